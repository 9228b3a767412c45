//! What a rank needs of its surroundings: a clock, a scheduler, a transport and device streams.
//!
//! In a real job those are the actors. `collectix-sim` supplies its own, and runs a [`Guest`] on them.
//!
//! **This module is internal**, and may change in any release.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use collectix_core::call::Options;
use collectix_core::dump::Dump;
use collectix_core::fault::Fault;
use collectix_core::recorder::Record;
use collectix_core::roster::Roster;
use collectix_core::topology::Topology;

use crate::Group;
pub use crate::actor::scheduler::Event;
pub use crate::link::{Line, Link, Wake};
pub use crate::rank::Turn;
use crate::rank::{Patience, Rank};
use crate::settings::DumpDir;
pub use crate::settings::{DEFAULT_TIMEOUT, MAX_RANKS};
pub use crate::staging::{Copier, Transfer};
use crate::telemetry::FlightLog;

/// The surroundings of one rank. Only [`park`](Self::park), [`dawdle`](Self::dawdle) and
/// [`resume`](Self::resume) are called without the rank's lock, so no other method may call the rank.
pub trait Host: Send + Sync {
    /// Nanoseconds since some fixed moment.
    fn now_ns(&self) -> u64;
    /// Has the scheduler take a turn.
    fn summon(&self);
    /// Asks for a link to a peer, which may be the rank itself. An [`Event`] answers.
    fn dial(&self, peer: usize);
    /// Says that the rank has ended, and will dial no more.
    fn hang_up(&self);
    /// Passes a transfer to the [`Copier`] of its device.
    fn copy(&self, transfer: Transfer);

    /// What ends the caller's next [`park`](Self::park).
    fn unparker(&self) -> Waker;
    /// Blocks the caller for at most this long. It may return early for no reason.
    fn park(&self, timeout: Duration);
    /// Says that the caller has found a call unfinished, and may ask again in a loop.
    fn dawdle(&self) {}
    /// Says that a caller that may have parked has nothing on loan to the engine, so this may unwind.
    fn resume(&self) {}

    /// Whether ranks of one host may map each other's symmetric memory.
    fn can_share_memory(&self) -> bool {
        true
    }
    /// Whether calls are only timed, and move no payload.
    fn is_timing_only(&self) -> bool {
        false
    }
    /// Says that a call has ended, so many nanoseconds after it was made.
    fn note_call(&self, _record: &Record, _has_succeeded: bool, _time_ns: u64) {}
    /// Says that a group has failed.
    fn note_failure(&self, _fault: &Fault) {}
}

/// A rank whose host does the work of its actors, on one thread and by its own clock.
#[derive(Clone)]
pub struct Guest(Arc<Rank>);

impl Guest {
    /// Starts world rank `me`.
    pub fn start(me: usize, topology: Arc<Topology>, options: Options, host: Arc<dyn Host>) -> (Self, Group) {
        let rank = Arc::new(Rank::new(me, host));
        rank.settle_in(Patience::NONE, FlightLog::new(0, topology.ranks(), DumpDir::Nowhere));
        (Self(Arc::clone(&rank)), Group::open(rank, Roster::world(me, topology), options))
    }

    /// Passes on what a scheduler is told, and returns whether a turn is due.
    pub fn hear(&self, event: Event) -> bool {
        self.0.hear(event)
    }

    /// Takes the scheduler's turn.
    pub fn take_turn(&self) -> Turn {
        self.0.take_turn()
    }

    /// Fails every pending and later call, and lets go of the links.
    pub fn stop(&self, why: &str) {
        self.0.stop(why);
    }

    /// The flight record, with times by the host's clock.
    pub fn dump(&self) -> Dump {
        self.0.dump()
    }
}

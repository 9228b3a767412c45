//! Lets another crate run ranks without the actors. `collectix-sim` implements [`Runtime`] and [`GpuRuntime`], and does
//! the Scheduler's work for each [`DrivenRank`].
//!
//! **This module is internal**, and may change in any release.

use std::sync::Arc;

use collectix_core::call::Options;
use collectix_core::dump::Dump;
use collectix_core::roster::Roster;
use collectix_core::topology::Topology;

pub use crate::api::intercept_init;
pub use crate::bootstrap::settings::{DEFAULT_TIMEOUT, MAX_RANKS};
pub use crate::gpu::{Copier, CopyRequest, GpuRuntime};
pub use crate::progress::NextWake;
use crate::progress::{Rank, WaitPolicy};
pub use crate::runtime::Runtime;
pub use crate::runtime::budget::unconstrained;
use crate::telemetry::{DumpDir, FlightLog};
pub use crate::transport::{ControlChannel, Link, TransportEvent, Wake};
use crate::{Group, Work};

/// A rank whose owner does the work of its actors, on one thread and by the owner's clock.
#[derive(Clone)]
pub struct DrivenRank(Arc<Rank>);

impl DrivenRank {
    /// Starts world rank `me`.
    pub fn start(
        me: usize,
        topology: Arc<Topology>,
        options: Options,
        runtime: Arc<dyn GpuRuntime>,
    ) -> (Self, Group) {
        Self::open(Roster::world(me, topology), options, runtime)
    }

    /// Starts a newcomer in its transitional group. The work yields the group that its program gets.
    pub fn join(roster: Roster, options: Options, runtime: Arc<dyn GpuRuntime>) -> (Self, Work<Group>) {
        let (rank, transitional) = Self::open(roster, options, runtime);
        (rank, transitional.grow())
    }

    fn open(roster: Roster, options: Options, runtime: Arc<dyn GpuRuntime>) -> (Self, Group) {
        let rank = Arc::new(Rank::new(roster.peer(roster.rank), runtime));
        // A counter for each pair of ranks would slow a large simulation by a tenth.
        rank.disable_wait_metrics();
        rank.configure(WaitPolicy::never_spin(), FlightLog::new(0, roster.world_size, DumpDir::Nowhere));
        (Self(Arc::clone(&rank)), Group::open(rank, roster, options))
    }

    /// Passes on an event that a Scheduler would receive, and returns whether a turn is due.
    pub fn handle_event(&self, event: TransportEvent) -> bool {
        self.0.handle_event(event)
    }

    /// Takes the scheduler's turn.
    pub fn take_turn(&self) -> NextWake {
        self.0.take_turn()
    }

    /// Fails every pending and later call, and lets go of the links.
    pub fn stop(&self, why: &str) {
        self.0.stop(why);
    }

    /// The flight record without the calls that have ended.
    pub fn pending(&self) -> Dump {
        self.0.dump(None, 0)
    }

    /// The flight record, with times by the runtime's clock.
    pub fn dump(&self) -> Dump {
        self.0.dump(None, usize::MAX)
    }
}

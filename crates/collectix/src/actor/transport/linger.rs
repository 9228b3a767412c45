//! Keeps a Transport, and its process, alive until its peers have all that the rank has sent.
//!
//! A call ends when its frames have reached the kernel. If a connection then broke, only this process could send them
//! again. So when the rank ends or the process exits, each peer is asked to read them and to say that it has. On a
//! healthy network that takes one round trip.

use std::collections::BTreeSet;
use std::time::Duration;

use actix::Addr;
use collectix_core::connection::linger_limit;
use collectix_core::fault::name_ranks;

use super::{Transport, TransportInput};
use crate::platform::exit::{ExitDelay, ExitHook};
use crate::transport::control::Session;

/// The limit for a rank that has seen a group fail. Some peer is then likely never to answer.
const LIMIT_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// How long an exit waits for the Transport to begin. Its thread may be the one that is exiting.
const START_LIMIT: Duration = Duration::from_millis(500);

pub(super) struct Linger {
    rank: usize,
    limit: Duration,
    /// The peers that have been asked and have not answered. Absent until lingering begins.
    awaited: Option<BTreeSet<usize>>,
    has_left: bool,
    exit_delay: Option<ExitDelay>,
}

impl Linger {
    pub fn new(rank: usize, timeout: Duration) -> Self {
        Self { rank, limit: linger_limit(timeout), awaited: None, has_left: false, exit_delay: None }
    }

    pub fn note_failure(&mut self) {
        self.limit = self.limit.min(LIMIT_AFTER_FAILURE);
    }

    /// Notes that the rank has ended, so that the Transport stops once it has lingered.
    pub fn leave(&mut self) {
        self.has_left = true;
    }

    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Holds the exit of the process until the Transport has lingered.
    pub fn hold_exit(&mut self) {
        self.exit_delay = Some(ExitDelay::new(self.limit + START_LIMIT));
    }

    /// Asks the peers, unless that has been done. Returns how long to wait for them.
    pub fn begin<'a>(&mut self, sessions: impl Iterator<Item = (usize, &'a Session)>) -> Duration {
        if self.awaited.is_none() {
            self.awaited = Some(BTreeSet::new());
            sessions.for_each(|(peer, session)| self.add_late_session(peer, session));
        }
        self.limit
    }

    /// Asks one more peer, if lingering has begun.
    pub fn add_late_session(&mut self, peer: usize, session: &Session) {
        if let Some(awaited) = &mut self.awaited {
            awaited.insert(peer);
            session.send_closing(false);
        }
    }

    /// Notes that a peer has answered or gone.
    pub fn release(&mut self, peer: usize) {
        self.awaited.iter_mut().for_each(|awaited| _ = awaited.remove(&peer));
    }

    pub fn expire(&mut self) {
        let silent = Vec::from_iter(self.awaited.replace(BTreeSet::new()).into_iter().flatten());
        if !silent.is_empty() {
            let (rank, peers) = (self.rank, name_ranks(&silent));
            tracing::warn!(target: "collectix", rank, peers, "ending before some peers have confirmed its last frames");
        }
    }

    /// Lets the process exit if nobody is awaited any more. Returns whether the Transport is to stop.
    pub fn poll_stop(&mut self) -> bool {
        let is_over = self.awaited.as_ref().is_some_and(BTreeSet::is_empty);
        self.exit_delay.take_if(|_| is_over);
        is_over && self.has_left
    }
}

/// Has a Transport linger when its process exits.
pub(super) fn delay_exit(transport: Addr<Transport>) -> ExitHook {
    ExitHook::new(move || transport.do_send(TransportInput::Exiting(ExitDelay::new(START_LIMIT))))
}

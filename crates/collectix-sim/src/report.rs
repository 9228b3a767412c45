//! The outcome of a simulation that reached its end.

use std::time::Duration;

use crate::Strike;

/// The outcome of a [`Simulation`](crate::Simulation) whose ranks each return a `T`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report<T> {
    pub(crate) results: Vec<Option<T>>,
    pub(crate) elapsed: Duration,
    pub(crate) trace_hash: u64,
    pub(crate) messages: u64,
    pub(crate) faults: Vec<Strike>,
    pub(crate) connection_stats: ConnectionStats,
}

/// How often each kind of trouble befell the connections of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionStats {
    /// Dials to a rank that no longer listens.
    pub refused: u64,
    /// Dials that were rejected because the peer had dialled too.
    pub crossed: u64,
    /// Handshakes that were reset, counted at each end that saw it.
    pub reset_handshakes: u64,
    /// Dials that found no route.
    pub unrouted: u64,
    /// Open connections that were reset.
    pub reset: u64,
    /// Open connections that went silent.
    pub silent: u64,
    /// Open connections that damaged a byte.
    pub damaged: u64,
    /// Broken connections that were replaced.
    pub resumed: u64,
}

impl<T> Report<T> {
    /// What each rank returned. There is nothing for one that crashed, or was paused for good, before that. Of a
    /// rank that was restarted, the last process to return counts.
    pub fn results(&self) -> &[Option<T>] {
        &self.results
    }

    /// The same, by value.
    pub fn into_results(self) -> Vec<Option<T>> {
        self.results
    }

    /// The ranks that returned, each with its result.
    pub fn survivors(&self) -> impl Iterator<Item = (usize, &T)> {
        self.results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref()?)))
    }

    /// The virtual time at which the last of them returned.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// A digest of what happened when: every message, fault and end of a call, but not the data.
    ///
    /// The same program, settings and seed give the same digest, on one version of collectix.
    pub fn trace_hash(&self) -> u64 {
        self.trace_hash
    }

    /// How many frames the ranks sent. A long message takes several.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// The faults that have struck, in their order, each with its time and the calls that it hit.
    pub fn faults(&self) -> &[Strike] {
        &self.faults
    }

    /// What befell the connections, so that a test can tell that its faults had an effect.
    #[doc(hidden)]
    pub fn connection_stats(&self) -> ConnectionStats {
        self.connection_stats
    }
}

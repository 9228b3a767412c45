//! A fault that has struck, as a report tells of it.

use std::fmt;
use std::time::Duration;

/// A [`Fault`](crate::Fault) as it happened. It prints like this:
///
/// ```text
/// at 1.2ms: crash of rank 2, which hit rank 2 in all_reduce(sum, 1 × u64) #3 at src/train.rs:31
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strike {
    pub(crate) id: FaultId,
    pub(crate) fault: String,
    pub(crate) time: Duration,
    pub(crate) duration: Option<Duration>,
    pub(crate) calls: Vec<(usize, String)>,
}

/// Tells a fault from the others of its run, also when some of those are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FaultId {
    /// The rank whose program has injected it, if it was not planned from the start.
    pub injector: Option<usize>,
    /// How many faults have come from the same source before it.
    pub number: usize,
}

impl Strike {
    /// The virtual time at which it struck.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// The calls that it hit: the oldest pending one of each rank that the fault names, with that rank. It is empty if
    /// they were between calls. Of a partition, only the first eight ranks are looked at.
    pub fn calls(&self) -> &[(usize, String)] {
        &self.calls
    }
}

impl fmt::Display for Strike {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {:?}: {}", self.time, self.fault)?;
        if let Some(duration) = self.duration {
            write!(f, " for {duration:?}")?;
        }
        let calls = Vec::from_iter(self.calls.iter().map(|(rank, call)| format!("rank {rank} in {call}")));
        if calls.is_empty() {
            f.write_str(", between calls")
        } else {
            write!(f, ", which hit {}", calls.join(", and "))
        }
    }
}

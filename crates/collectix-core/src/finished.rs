//! A call that has ended, as the engine reports it.

use std::sync::Arc;

use crate::control::Decision;
use crate::fault::Failure;
use crate::recorder::Record;
use crate::roster::Roster;

/// A call that has ended, with its operation.
pub struct Finished<O> {
    /// Which call it was.
    pub record: Record,
    /// What was submitted with the call.
    pub operation: O,
    /// How it ended.
    pub result: Result<Success, Box<Failure>>,
}

/// What a call yields beyond the content of its buffers.
#[derive(Debug)]
pub enum Success {
    /// A collective yields nothing.
    Collective,
    /// A send, a receive or an access yields the world rank at the other end.
    Peer(usize),
    /// An access found that this world rank had freed the buffer.
    Freed(usize),
    /// A wait yields the index of a signal and its value.
    Signal(usize, u64),
    /// A call that was abandoned before anything depended on it yields nothing.
    Cancelled,
    /// An `agree` yields a decision that includes this rank.
    Decided(Arc<Decision>),
    /// A `shrink` or a `grow` yields the next group, which has yet to be opened.
    Regrouped(Arc<Roster>),
}

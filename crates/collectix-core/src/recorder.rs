//! The flight recorder: a rank's most recent calls. It answers a peer's probe about an earlier call,
//! and is written out when a group fails.

use std::collections::VecDeque;

use crate::call::Origin;
use crate::fault::Failure;
use crate::frame::GroupId;
use crate::signature::Signature;

const CAPACITY: usize = 1024;

/// What is noted of a call when it is made.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its group.
    pub group: GroupId,
    /// Its number, if it is a collective and was given one.
    pub seq: Option<u32>,
    /// The call, or its first collective if it has several stages.
    pub signature: Signature,
    /// Where it was made.
    pub origin: Origin,
    /// The world rank at the other end of a send or receive, once that is known.
    pub peer: Option<u32>,
    pub(crate) made_ns: u64,
}

impl Record {
    #[inline]
    pub(crate) fn new(group: GroupId, signature: Signature, origin: Origin, made_ns: u64) -> Self {
        Self { group, seq: None, signature, origin, peer: None, made_ns }
    }
}

/// A call that has ended.
pub(crate) struct Entry {
    pub record: Record,
    pub ended_ns: u64,
    pub failure: Option<Box<Failure>>,
}

#[derive(Default)]
pub(crate) struct Recorder(VecDeque<Entry>);

impl Recorder {
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(entry);
    }

    /// Oldest first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.0.iter()
    }
}

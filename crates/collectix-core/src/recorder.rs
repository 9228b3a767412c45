//! The flight recorder: a rank's most recent calls. It answers a peer that disputes one, and is
//! written out when a group fails.

use std::collections::VecDeque;
use std::time::Duration;

use crate::call::Origin;
use crate::frame::GroupId;
use crate::signature::Signature;

const CAPACITY: usize = 1024;

/// What is noted of every call.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its group.
    pub group: GroupId,
    /// Its number, if it is a collective and was given one.
    pub seq: Option<u32>,
    /// The call. Of one with several stages, the first.
    pub signature: Signature,
    /// Where it was made.
    pub origin: Origin,
    /// The world rank at the other end of a send or receive, once that is known.
    pub peer: Option<u32>,
    pub(crate) made_ns: u64,
    pub(crate) ended_ns: u64,
    pub(crate) has_failed: bool,
    /// If it has, the peers that its two lanes were waiting for.
    pub(crate) blocked_on: [Option<u32>; 2],
}

impl Record {
    #[inline]
    pub(crate) fn new(group: GroupId, signature: Signature, origin: Origin, now: Duration) -> Self {
        let (made_ns, blocked_on) = (now.as_nanos() as u64, [None; 2]);
        Self {
            group,
            seq: None,
            signature,
            origin,
            peer: None,
            made_ns,
            ended_ns: made_ns,
            has_failed: false,
            blocked_on,
        }
    }

    /// The time from the call to its end.
    #[inline]
    pub fn seconds(&self) -> f64 {
        self.ended_ns.saturating_sub(self.made_ns).cast_signed() as f64 * 1e-9
    }
}

#[derive(Default)]
pub(crate) struct Recorder {
    records: VecDeque<Record>,
}

impl Recorder {
    #[inline]
    pub fn push(&mut self, record: &Record) {
        if self.records.len() == CAPACITY {
            self.records.pop_front();
        }
        self.records.push_back(*record);
    }

    /// Oldest first.
    pub fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.records.iter()
    }
}

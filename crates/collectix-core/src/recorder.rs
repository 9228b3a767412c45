//! The flight recorder: a rank's most recent calls. It answers a peer's probe about an earlier call,
//! and is written out when a group fails.

use std::collections::VecDeque;
use std::time::Duration;

use crate::call::Origin;
use crate::fault::Failure;
use crate::frame::GroupId;
use crate::signature::{Method, Signature};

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
    /// The timeout with which the call was made.
    pub(crate) timeout: Duration,
}

impl Record {
    #[inline]
    pub(crate) fn new(group: GroupId, signature: Signature, origin: Origin, made_ns: u64) -> Self {
        Self { group, seq: None, signature, origin, peer: None, made_ns, timeout: Duration::MAX }
    }

    /// As a timeout names the call of world rank `me`: `recv(4 × u8, tag 7) from rank 2, by rank 0 at src/main.rs:9`.
    pub(crate) fn describe(&self, me: usize) -> String {
        format!("{}, by rank {me} at {}", self.name(), self.origin)
    }

    /// The call, with its number or its other end.
    pub(crate) fn name(&self) -> String {
        let signature = self.signature;
        let is_inbound = matches!(signature.method(), Some(Method::Recv | Method::Get));
        let place = match (self.seq, self.peer) {
            (Some(seq), _) => format!(" #{seq}"),
            (None, Some(peer)) => format!(" {} rank {peer}", if is_inbound { "from" } else { "to" }),
            (None, None) => String::new(),
        };
        format!("{signature}{place}")
    }
}

/// A call that has ended.
pub(crate) struct Entry {
    pub record: Record,
    pub ended_ns: u64,
    pub failure: Option<Box<Failure>>,
}

pub(crate) struct Recorder(VecDeque<Entry>);

impl Default for Recorder {
    /// It starts small, because a large simulation has one for each rank.
    fn default() -> Self {
        Self(VecDeque::with_capacity(1))
    }
}

impl Recorder {
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(entry);
    }

    /// Oldest first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> + ExactSizeIterator {
        self.0.iter()
    }
}

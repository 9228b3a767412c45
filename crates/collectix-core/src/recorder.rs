//! The most recent calls of a rank, kept so that it can say what it did when a peer disagrees.

use std::collections::VecDeque;

use crate::call::Origin;
use crate::frame::GroupId;
use crate::signature::Signature;

const CAPACITY: usize = 1024;

/// A call that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub group: GroupId,
    pub seq: u32,
    pub signature: Signature,
    pub origin: Origin,
}

#[derive(Default)]
pub(crate) struct Recorder {
    records: VecDeque<Record>,
}

impl Recorder {
    #[inline]
    pub fn push(&mut self, record: Record) {
        if self.records.len() == CAPACITY {
            self.records.pop_front();
        }
        self.records.push_back(record);
    }

    pub fn find(&self, group: GroupId, seq: u32) -> Option<&Record> {
        self.records.iter().rev().find(|record| (record.group, record.seq) == (group, seq))
    }
}

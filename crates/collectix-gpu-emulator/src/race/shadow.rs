//! For each byte of a block, the last write and the reads since then.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::clock::Stamp;
use crate::gpu::Gpu;

/// The history of one block, by address.
#[derive(Clone, Default)]
pub struct Shadow(Arc<Mutex<RangeMap<usize, History>>>);

#[derive(Clone, Default, PartialEq, Eq)]
struct History {
    write: Option<Accessor>,
    reads: Vec<Accessor>,
}

/// A piece of work, as a report names it.
#[derive(Clone, Copy)]
pub struct Accessor {
    pub name: &'static str,
    pub gpu: &'static Gpu,
    pub stamp: Stamp,
}

/// Bytes that a piece of work reads or writes.
#[derive(Clone)]
pub struct Access {
    pub shadow: Shadow,
    pub addresses: Range<usize>,
    pub is_write: bool,
}

/// Two accesses to the same bytes, at least one of them a write, that nothing orders.
pub struct Race {
    /// Each with whether it writes.
    pub sides: [(Accessor, bool); 2],
    addresses: Range<usize>,
}

impl Access {
    /// Adds the access to its block's history. Returns its first race with an access that is not `is_before` it.
    pub fn apply(&self, by: Accessor, is_before: impl Fn(Stamp) -> bool) -> Option<Race> {
        let mut histories = self.shadow.0.lock();
        let untouched = histories.gaps(&self.addresses).map(|gap| (gap, History::default()));
        let touched = histories.overlapping(&self.addresses).map(|(range, history)| {
            (range.start.max(self.addresses.start)..range.end.min(self.addresses.end), history.clone())
        });
        let mut race = None;
        for (addresses, mut history) in Vec::from_iter(touched.chain(untouched)) {
            history.reads.retain(|read| !is_before(read.stamp));
            let write = history.write.filter(|write| !is_before(write.stamp)).map(|write| (write, true));
            let read = history.reads.first().filter(|_| self.is_write).map(|&read| (read, false));
            if let Some(other) = write.or(read) {
                race.get_or_insert(Race {
                    sides: [other, (by, self.is_write)],
                    addresses: addresses.clone(),
                });
            }
            if self.is_write {
                history = History { write: Some(by), reads: Vec::new() };
            } else {
                history.reads.push(by);
            }
            histories.insert(addresses, history);
        }
        race
    }
}

impl PartialEq for Accessor {
    fn eq(&self, other: &Self) -> bool {
        self.stamp == other.stamp
    }
}

impl Eq for Accessor {}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, second] = self.sides.map(|(Accessor { name, gpu, stamp }, is_write)| {
            let kind = if is_write { "write" } else { "read" };
            let stream = crate::streams::stream_name(stamp.stream);
            format!("the {kind} by {name} on {stream} of device {}", gpu.ordinal)
        });
        let (len, start) = (self.addresses.len(), self.addresses.start);
        write!(f, "a race on {len} bytes at {start:#x}: nothing orders {first} and {second}")
    }
}

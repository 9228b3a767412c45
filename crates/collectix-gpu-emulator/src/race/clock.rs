//! Vector clocks over streams.

use std::collections::BTreeMap;

/// Names one piece of queued work. Serial numbers rise in the order in which work is queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub stream: usize,
    pub serial: u64,
}

/// For each stream, the last work that is known to come before some moment.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn covers(&self, stamp: Stamp) -> bool {
        self.0.get(&stamp.stream).is_some_and(|&serial| serial >= stamp.serial)
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.0.iter().map(|(&stream, &serial)| Stamp { stream, serial })
    }
}

impl Extend<Stamp> for Clock {
    fn extend<I: IntoIterator<Item = Stamp>>(&mut self, stamps: I) {
        for Stamp { stream, serial } in stamps {
            let latest = self.0.entry(stream).or_default();
            *latest = serial.max(*latest);
        }
    }
}

//! Chooses how all but the shortest payloads are written to a ring.
//!
//! Between cores that share a cache, plain stores are quickest. Between chiplets or sockets, each line must
//! first be taken back from the reader's cache, and stores that go straight to memory are several times as quick.
//! Threads move and virtual machines hide their layout, so now and then both ways are timed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::region::Shared;

/// A shorter payload would lose more by its round trip to memory than it can gain.
pub(super) const LEAST_BYTES: usize = 512;
/// What a trial writes each way. On much less than this, the two take equally long.
static SAMPLE: [u8; 4 << 10] = [0; 4 << 10];
const BYTES_PER_TRIAL: usize = 1 << 20;
/// Streaming costs the reader a trip to memory, so it must save the writer this factor.
const HANDICAP: u32 = 2;
/// So many trials in a row must speak for a change, because an interrupt can spoil any one.
const QUORUM: u8 = 3;

#[derive(Default)]
pub(super) struct Scribe {
    is_streaming: bool,
    dissent: u8,
    until_trial: usize,
}

impl Scribe {
    /// Writes the payload at the start of `free`. The rest of that may hold anything afterwards.
    ///
    /// # Safety
    /// As for [`Shared::write`], over all of `free`.
    #[inline(never)]
    pub unsafe fn write(&mut self, memory: &impl Shared, free: Range<usize>, payload: &[u8]) {
        let write = |is_streaming: bool, offset: usize, bytes: &[u8]| {
            assert!(offset + bytes.len() <= free.len());
            let at = free.start + offset;
            // SAFETY: the bytes lie within `free`.
            unsafe { if is_streaming { memory.stream(at, bytes) } else { memory.write(at, bytes) } }
        };
        if self.until_trial == 0 && free.len() >= 2 * SAMPLE.len() {
            let [streamed, cached] = [(true, 0), (false, SAMPLE.len())].map(|(is_streaming, offset)| {
                let start = Instant::now();
                write(is_streaming, offset, &SAMPLE);
                memory.fence();
                start.elapsed()
            });
            self.judge(cached, streamed);
        }
        write(self.is_streaming, 0, payload);
        self.until_trial = self.until_trial.saturating_sub(payload.len());
    }

    fn judge(&mut self, cached: Duration, streamed: Duration) {
        self.dissent = if (cached > HANDICAP * streamed) == self.is_streaming { 0 } else { self.dissent + 1 };
        if self.dissent == QUORUM {
            (self.is_streaming, self.dissent) = (!self.is_streaming, 0);
        }
        self.until_trial = if self.dissent == 0 { BYTES_PER_TRIAL } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::super::Region;
    use super::*;

    #[test]
    fn every_way_writes_the_payload_and_nothing_beyond_what_is_free() {
        let trial = 2 * SAMPLE.len();
        let payload: Vec<u8> = (0..2 * trial).map(|index| (index % 251 + 1) as u8).collect();
        for (is_streaming, until_trial) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            for (free, len) in [(64..63 + trial, 512), (3..3 + trial, 513), (128..205 + trial, trial + 77)] {
                let memory = Region::private(2 * trial);
                let mut scribe = Scribe { is_streaming, until_trial, dissent: 0 };
                // SAFETY: no other thread has the region.
                let bytes = unsafe {
                    memory.write(0, &vec![0xff; memory.len()]);
                    scribe.write(&memory, free.clone(), &payload[1..=len]);
                    memory.read(0..memory.len())
                };
                assert!(bytes[free.start..][..len] == payload[1..=len]);
                assert!(bytes[..free.start].iter().chain(&bytes[free.end..]).all(|&byte| byte == 0xff));
            }
        }
    }

    #[test]
    fn only_a_run_of_trials_changes_the_way() {
        let mut scribe = Scribe::default();
        let ways = [9, 9, 1, 9, 9, 9, 1, 9, 1, 2, 1].map(|cached| {
            scribe.judge(Duration::from_micros(cached), Duration::from_micros(1));
            u8::from(scribe.is_streaming)
        });
        assert_eq!(ways, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}

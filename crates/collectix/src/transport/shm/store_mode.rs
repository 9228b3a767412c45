//! Chooses between plain and streaming stores for the longer payloads of a ring.
//!
//! Between cores that share a cache, plain stores are quickest. Between chiplets or sockets, each line must
//! first be taken back from the reader's cache, and stores that go straight to memory are several times as quick.
//! Threads move and virtual machines hide their layout, so now and then both modes are timed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::region::RingMemory;

/// A shorter payload would lose more by its round trip to memory than it can gain.
pub(super) const MIN_STREAMED_BYTES: usize = 512;
/// What a trial writes in each mode. On much less than this, the two modes take equally long.
static SAMPLE: [u8; 4 << 10] = [0; 4 << 10];
const BYTES_PER_TRIAL: usize = 1 << 20;
/// Streaming costs the reader a trip to memory, so it must save the writer this factor.
const STREAMING_MARGIN: u32 = 2;
/// This many trials in a row must favour the other mode, because an interrupt can spoil any one.
const VOTES_TO_SWITCH: u8 = 3;

#[derive(Default)]
pub(super) struct StoreModeTuner {
    is_streaming: bool,
    votes_to_switch: u8,
    until_trial: usize,
}

impl StoreModeTuner {
    /// Writes the payload at the start of `free`. The rest of that may hold anything afterwards.
    ///
    /// # Safety
    /// As for [`RingMemory::write`], over all of `free`.
    #[inline(never)]
    pub unsafe fn write(&mut self, memory: &impl RingMemory, free: Range<usize>, payload: &[u8]) {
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
            self.record_trial(cached, streamed);
        }
        write(self.is_streaming, 0, payload);
        self.until_trial = self.until_trial.saturating_sub(payload.len());
    }

    fn record_trial(&mut self, cached: Duration, streamed: Duration) {
        self.votes_to_switch = if (cached > STREAMING_MARGIN * streamed) == self.is_streaming {
            0
        } else {
            self.votes_to_switch + 1
        };
        if self.votes_to_switch == VOTES_TO_SWITCH {
            (self.is_streaming, self.votes_to_switch) = (!self.is_streaming, 0);
        }
        self.until_trial = if self.votes_to_switch == 0 { BYTES_PER_TRIAL } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::super::Region;
    use super::*;

    #[test]
    fn every_mode_writes_the_payload_and_nothing_beyond_what_is_free() {
        let trial = 2 * SAMPLE.len();
        let payload: Vec<u8> = (0..2 * trial).map(|index| (index % 251 + 1) as u8).collect();
        for (is_streaming, until_trial) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            for (free, len) in [(64..63 + trial, 512), (3..3 + trial, 513), (128..205 + trial, trial + 77)] {
                let memory = Region::private(2 * trial);
                let mut store_mode = StoreModeTuner { is_streaming, until_trial, votes_to_switch: 0 };
                // SAFETY: no other thread has the region.
                let bytes = unsafe {
                    memory.write(0, &vec![0xff; memory.len()]);
                    store_mode.write(&memory, free.clone(), &payload[1..=len]);
                    memory.read(0..memory.len())
                };
                assert!(bytes[free.start..][..len] == payload[1..=len]);
                assert!(bytes[..free.start].iter().chain(&bytes[free.end..]).all(|&byte| byte == 0xff));
            }
        }
    }

    #[test]
    fn only_a_run_of_trials_changes_the_mode() {
        let mut store_mode = StoreModeTuner::default();
        let modes = [9, 9, 1, 9, 9, 9, 1, 9, 1, 2, 1].map(|cached| {
            store_mode.record_trial(Duration::from_micros(cached), Duration::from_micros(1));
            u8::from(store_mode.is_streaming)
        });
        assert_eq!(modes, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}

//! Chooses how long payloads are written to a ring.
//!
//! Between cores that share a cache, plain stores are quickest. Between chiplets or sockets, each line must
//! first be taken back from the reader's cache, and stores that go straight to memory are several times as quick.
//! Threads move and virtual machines hide their layout, so now and then both ways are timed.

use std::time::{Duration, Instant};

use super::region::Shared;

/// A shorter payload would lose more by its round trip to memory than it can gain.
pub(super) const LEAST_BYTES: usize = 4 << 10;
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
    /// # Safety
    /// As for [`Shared::write`].
    #[inline(never)]
    pub unsafe fn write(&mut self, memory: &impl Shared, mut at: usize, mut payload: &[u8]) {
        let len = payload.len();
        let sample = if len >= 2 * LEAST_BYTES { LEAST_BYTES } else { LEAST_BYTES / 2 };
        let mut write = |is_streaming: bool, len: usize| {
            let (bytes, rest) = payload.split_at(len.min(payload.len()));
            // SAFETY: the caller's promise covers every part of the payload.
            unsafe { if is_streaming { memory.stream(at, bytes) } else { memory.write(at, bytes) } }
            (at, payload) = (at + bytes.len(), rest);
        };
        if self.until_trial == 0 {
            let [streamed, cached] = [true, false].map(|is_streaming| {
                let start = Instant::now();
                write(is_streaming, sample);
                memory.fence();
                start.elapsed()
            });
            self.judge(cached, streamed);
        }
        write(self.is_streaming, usize::MAX);
        self.until_trial = self.until_trial.saturating_sub(len);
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
    fn every_way_writes_the_payload_and_nothing_else() {
        let payload: Vec<u8> = (0..3 * LEAST_BYTES).map(|index| (index % 251 + 1) as u8).collect();
        for (is_streaming, until_trial) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            for (at, len) in [(64, LEAST_BYTES), (3, LEAST_BYTES + 1), (128, 2 * LEAST_BYTES + 77)] {
                let memory = Region::private(4 * LEAST_BYTES);
                let mut expected = vec![0; memory.len()];
                expected[at..at + len].copy_from_slice(&payload[1..=len]);
                // SAFETY: no other thread has the region.
                unsafe {
                    Scribe { is_streaming, until_trial, dissent: 0 }.write(&memory, at, &payload[1..=len]);
                    assert!(memory.read(0..memory.len()) == expected);
                }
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

//! Chooses between plain and streaming stores for the longer payloads of a ring.
//!
//! Between cores that share a cache, plain stores are quickest. Between chiplets or sockets, each line must first be taken
//! back from the reader's cache, and on some processors stores that go straight to memory are several times as quick.
//! Threads move and virtual machines hide their layout, so now and then two payloads are timed, one in each mode. The
//! answer depends on their length, so each class of lengths has a mode of its own.

use std::time::Instant;

use super::region::RingMemory;

/// A shorter payload would lose more by its round trip to memory than it can gain.
pub(super) const MIN_STREAMED_BYTES: usize = 512;
/// Each class holds lengths up to four times those of the class before. The last holds all the rest.
const CLASSES: usize = 4;
const WRITES_PER_TRIAL: u32 = 256;
/// Streaming costs the reader a trip to memory, so it must save the writer this factor.
const STREAMING_MARGIN: f32 = 2.0;
/// This many trials in a row must favour the other mode, because an interrupt can spoil any one.
const VOTES_TO_SWITCH: u8 = 3;

#[derive(Default)]
pub(super) struct StoreModeTuner([Class; CLASSES]);

#[derive(Clone, Copy, Default)]
struct Class {
    is_streaming: bool,
    votes_to_switch: u8,
    until_trial: u32,
    /// The first half of a trial: the nanoseconds that a byte took with plain stores.
    plain_time: Option<f32>,
}

impl StoreModeTuner {
    /// Writes a payload of at least [`MIN_STREAMED_BYTES`].
    ///
    /// # Safety
    /// As for [`RingMemory::write`].
    #[inline(never)]
    pub unsafe fn write(&mut self, memory: &impl RingMemory, at: usize, payload: &[u8]) {
        // SAFETY: the caller's promise is passed on.
        let write = |is_streaming: bool| unsafe {
            if is_streaming { memory.stream(at, payload) } else { memory.write(at, payload) }
        };
        let index = (payload.len() / MIN_STREAMED_BYTES).ilog2() as usize / 2;
        let class = &mut self.0[index.min(CLASSES - 1)];
        if class.until_trial > 0 {
            class.until_trial -= 1;
            return write(class.is_streaming);
        }
        // The fences keep earlier stores out of the time, and these in it.
        memory.fence();
        let start = Instant::now();
        write(class.plain_time.is_some());
        memory.fence();
        class.record(start.elapsed().as_nanos() as f32 / payload.len() as f32);
    }
}

impl Class {
    /// Takes the time of a byte in one half of a trial.
    fn record(&mut self, time: f32) {
        let Some(plain_time) = self.plain_time.take() else { return self.plain_time = Some(time) };
        let favours_streaming = plain_time > STREAMING_MARGIN * time;
        self.votes_to_switch =
            if favours_streaming == self.is_streaming { 0 } else { self.votes_to_switch + 1 };
        if self.votes_to_switch == VOTES_TO_SWITCH {
            (self.is_streaming, self.votes_to_switch) = (favours_streaming, 0);
        }
        self.until_trial = if self.votes_to_switch == 0 { WRITES_PER_TRIAL } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::super::Region;
    use super::*;

    #[test]
    fn every_mode_and_each_half_of_a_trial_writes_the_payload_and_nothing_else() {
        let payload: Vec<u8> = (0..50_000).map(|index| (index % 251 + 1) as u8).collect();
        let states = [(false, 1, None), (true, 1, None), (false, 0, None), (false, 0, Some(1.0))];
        for (is_streaming, until_trial, plain_time) in states {
            for (at, len) in [(64, 512), (3, 2049), (128, 40_077)] {
                let (memory, mut expected) = (Region::private(payload.len()), vec![0; payload.len()]);
                expected[at..][..len].copy_from_slice(&payload[1..=len]);
                let class = Class { is_streaming, until_trial, plain_time, votes_to_switch: 0 };
                // SAFETY: no other thread has the region.
                let bytes = unsafe {
                    StoreModeTuner([class; CLASSES]).write(&memory, at, &payload[1..=len]);
                    memory.read(0..memory.len())
                };
                assert!(bytes == expected);
            }
        }
    }

    #[test]
    fn only_a_run_of_trials_changes_the_mode() {
        let mut class = Class::default();
        let modes = [9, 9, 1, 9, 9, 9, 1, 9, 1, 2, 1].map(|plain_time: u8| {
            class.record(plain_time.into());
            class.record(1.0);
            u8::from(class.is_streaming)
        });
        assert_eq!(modes, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}

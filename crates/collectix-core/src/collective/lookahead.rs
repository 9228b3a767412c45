//! Starts the device's part of calls whose turn in the engine has not come.

use super::offload::OffloadMode;
use super::pairing::Skip;
use super::queue::Queue;
use crate::operation::Operation;

/// How many calls are queued on their device at a time. The end of each call queues as many more.
const BURST_CALLS: usize = 64;

impl<O: Operation> Queue<O> {
    /// Queues calls on their device, in order, up to the first that must wait for its turn.
    #[inline]
    pub(super) fn queue_early(&mut self) {
        let is_open = self.offload_mode == OffloadMode::Open && !self.is_strict();
        for call in self.calls.range_mut(self.queued_early..).take(BURST_CALLS) {
            // A call after a refusal may well be a mismatch, so the library gets it only after the vote.
            let may_offload = is_open && call.skip == Skip::No;
            if call.operation.stages().is_some() || !call.operation.queue_early(&call.program, may_offload) {
                return;
            }
            self.queued_early += 1;
        }
    }

    /// Lets the second call fetch its first tile. The first call has all of its own.
    #[cold]
    pub(super) fn prefetch(&mut self) {
        let mut calls = self.calls.iter_mut();
        let (Some(running), Some(next)) = (calls.next(), calls.next()) else { return };
        let may_be_offloaded =
            self.offload_mode != OffloadMode::Declined && next.operation.offload().is_some();
        if !may_be_offloaded && running.operation.stages().is_none() && next.operation.stages().is_none() {
            next.operation.prefetch(&*next.program, &running.operation);
        }
    }
}

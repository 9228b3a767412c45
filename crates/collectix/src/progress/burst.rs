//! Notices that a caller is in the middle of queueing many calls.

/// A burst has at least this many calls, and is over when none has come for this long.
const MIN_CALLS: u32 = 8;
const MAX_GAP_NS: u64 = 50_000;

/// The calls that have been queued behind others since the Scheduler last looked.
#[derive(Default)]
pub(super) struct Burst {
    calls: u32,
    last_call_ns: u64,
}

impl Burst {
    #[inline]
    pub fn note_call(&mut self, now_ns: u64) {
        (self.calls, self.last_call_ns) = (self.calls.saturating_add(1), now_ns);
    }

    /// Returns whether a burst is under way, and starts counting again.
    pub fn take_is_under_way(&mut self, now_ns: u64) -> bool {
        std::mem::take(&mut self.calls) >= MIN_CALLS && now_ns.saturating_sub(self.last_call_ns) < MAX_GAP_NS
    }
}

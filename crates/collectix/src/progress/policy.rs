//! For how long a rank spins before it sleeps. That depends on who else needs the core.

use std::time::Duration;

use crate::runtime::Runtime;

/// The fast path looks for a frame this many times for each reading of the clock.
const LOOKS_PER_READING: u32 = 8;
/// Longer than a sleeping peer takes to wake, or two ranks would keep putting each other to sleep.
const CALLER_SPIN: Duration = Duration::from_millis(1);

/// How long each driver of the engine spins while it makes no progress.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WaitPolicy {
    /// Ranks outnumber cores, so a spinner offers its core to the peer that it waits for.
    pub(super) is_oversubscribed: bool,
    /// On the fast path, for a caller that blocks and for one that does not. Even the second is better off waiting
    /// a little than queueing its call.
    blocking_fast_path: Duration,
    async_fast_path: Duration,
    pub(super) blocked_caller: Duration,
    pub(super) future: Duration,
    /// A future yields after this long, even if it has budget left.
    pub(super) future_slice: Duration,
    /// The Scheduler may be taking its core from the program's computation, so it spins the least.
    pub(super) scheduler: Duration,
    /// The same while it runs a long call for a future that sleeps.
    pub(super) scheduler_for_future: Duration,
}

impl WaitPolicy {
    /// For a rank that sleeps as soon as it has to wait, as the user has asked or because its peers and its clock stand
    /// still until it stops.
    pub fn never_spin() -> Self {
        Self { future_slice: Duration::MAX, ..Self::default() }
    }

    /// For a rank whose peers are other processes.
    pub fn among_processes(is_oversubscribed: bool) -> Self {
        let (micros, nanos) = (Duration::from_micros, Duration::from_nanos);
        let with_own_core = |time| if is_oversubscribed { Duration::ZERO } else { time };
        Self {
            is_oversubscribed,
            blocking_fast_path: micros(if is_oversubscribed { 50 } else { 5 }),
            async_fast_path: with_own_core(nanos(500)),
            blocked_caller: CALLER_SPIN,
            future: CALLER_SPIN,
            future_slice: Duration::MAX,
            scheduler: with_own_core(micros(50)),
            scheduler_for_future: with_own_core(CALLER_SPIN),
        }
    }

    /// For a rank whose peers may be tasks on the thread that is polling, and whose Scheduler shares its thread.
    pub fn in_process(is_oversubscribed: bool) -> Self {
        let usual = Self::among_processes(is_oversubscribed);
        let policy =
            Self { future_slice: Duration::from_micros(5), scheduler_for_future: usual.scheduler, ..usual };
        // The fast path would yield the core while it holds the lock, and so hold up other ranks' Schedulers.
        if is_oversubscribed {
            Self { blocking_fast_path: Duration::ZERO, future: Duration::ZERO, ..policy }
        } else {
            policy
        }
    }

    /// Returns a function that says whether the fast path should go on waiting for a peer's frame.
    #[inline]
    pub(super) fn fast_path(
        &self,
        runtime: &dyn Runtime,
        will_block: bool,
        shares_core: bool,
    ) -> impl FnMut(bool) -> bool {
        let limit = if will_block { &self.blocking_fast_path } else { &self.async_fast_path };
        let (mut looks, mut deadline) = (0_u32, None);
        let mut has_time = move || {
            let now = runtime.now_ns();
            now < *deadline.get_or_insert_with(|| now + u64::from(limit.subsec_nanos()))
        };
        move |is_in_memory| {
            // A caller that goes on to queue more calls would pay a round trip through the kernel for each.
            if !will_block && !is_in_memory {
                return false;
            }
            if self.is_oversubscribed {
                return (!limit.is_zero() && has_time()).then(std::thread::yield_now).is_some();
            }
            looks += 1;
            !shares_core && (!looks.is_multiple_of(LOOKS_PER_READING) || has_time())
        }
    }
}

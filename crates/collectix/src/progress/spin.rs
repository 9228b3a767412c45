//! Drives the engine in a loop, for a bounded time.

use std::time::Duration;

use super::core_sharing::Yields;
use super::lock::Guard;
use super::state::State;

/// After this long with no progress, a spinner offers its core to other threads.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// Passes that make no progress are quick, so the clock is read only once in this many.
const PASSES_PER_READING: u32 = 32;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// How long to go on at most, even while making progress.
    pub slice: Duration,
    /// How long the engine may have made no progress, counting what other drivers saw of it.
    pub stall: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SpinOutcome {
    Reached,
    /// The slice is over. It really lasted this long.
    OutOfTime(Duration),
    Stalled,
}

/// Drives until `goal` holds or a limit is met. Other threads get the lock between passes.
#[inline]
pub(super) fn spin(state: &mut Guard, limits: Limits, goal: impl Fn(&State) -> bool) -> SpinOutcome {
    let (mut idle_passes, mut started, mut yields) = (0_u32, None, Yields::default());
    let yields_at_once = |state: &State| state.policy.is_oversubscribed || state.core_sharing.is_shared();
    let mut must_yield = yields_at_once(state);
    loop {
        let moved = state.pass();
        let is_reached = goal(state);
        if (moved || is_reached) && idle_passes > 0 {
            state.core_sharing.record_wait(std::mem::take(&mut yields));
        }
        if is_reached {
            state.stalled_since = None;
            return SpinOutcome::Reached;
        }
        if moved {
            (idle_passes, state.stalled_since, must_yield) = (0, None, yields_at_once(state));
        } else {
            idle_passes += 1;
        }
        let mut now = 0;
        if must_yield
            || limits.stall.is_zero()
            || started.is_none()
            || idle_passes.is_multiple_of(PASSES_PER_READING)
        {
            now = state.read_clock();
            let since = |then| Duration::from_nanos(now.saturating_sub(then));
            if !moved {
                let stalled = since(*state.stalled_since.get_or_insert(now));
                if stalled >= limits.stall {
                    state.core_sharing.forget();
                    return SpinOutcome::Stalled;
                }
                must_yield |= stalled >= YIELD_AFTER;
            }
            let elapsed = since(*started.get_or_insert(now));
            if elapsed >= limits.slice {
                return SpinOutcome::OutOfTime(elapsed);
            }
        }
        if must_yield && !moved {
            state.unlocked(std::thread::yield_now);
            yields.count += 1;
            yields.time += Duration::from_nanos(state.runtime.now_ns().saturating_sub(now));
        } else {
            state.bump();
        }
    }
}

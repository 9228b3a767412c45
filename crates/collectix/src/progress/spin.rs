//! Drives the engine in a loop, for a bounded time.

use std::time::Duration;

use super::guard::Guard;
use super::state::State;
use crate::runtime::Runtime;

/// After this long with no progress a spinner offers its core to others, crowded or not.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// The clock is read once in this many fruitless passes, and not at all for a call that is quicker.
const PASSES_PER_READING: u32 = 64;
/// Nor is it read for the first passes that make progress.
const FREE_PASSES: u32 = 8;
/// A sprint looks for a frame this many times for each reading of the clock.
const ASKS_PER_READING: u32 = 8;

/// Whether spinning can help a rank, which depends on who else needs the core.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WaitPolicy {
    /// Ranks outnumber cores, so the peer that is awaited may be waiting for this one.
    pub crowded: bool,
    /// The peers may be tasks on the very thread that is polling.
    pub in_process: bool,
    /// Neither time nor the peers move until this rank lets them.
    pub is_simulated: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// How long to go on at most, even while making progress.
    pub slice: Duration,
    /// How long the engine may have been still, counting what others saw of it.
    pub stall: Duration,
}

impl WaitPolicy {
    /// Of a simulated rank, which never spins.
    pub const NONE: Self = Self { crowded: true, in_process: true, is_simulated: true };

    /// Outlasts a sleeping peer's waking, or two ranks would keep putting each other to sleep.
    const CALLER_STALL: Duration = Duration::from_millis(1);

    /// A function that says whether a sprint is to go on waiting for a peer. Even a caller that has other things to
    /// do is better off waiting a little than queueing its call.
    #[inline]
    pub(super) fn of_sprint(self, runtime: &dyn Runtime, will_block: bool) -> impl FnMut() -> bool {
        let nanos = match (self.crowded, will_block) {
            (false, true) => 5_000,
            (false, false) => 500,
            // It yields with its rank's lock, which must not hold up a thread that schedules other ranks too.
            (true, true) if !self.in_process => 50_000,
            (true, _) => 0,
        };
        let (mut asks, mut end) = (0_u32, None);
        let mut has_time = move || {
            let now = runtime.now_ns();
            now < *end.get_or_insert(now + nanos)
        };
        move || {
            if self.crowded {
                return (nanos > 0 && has_time()).then(std::thread::yield_now).is_some();
            }
            asks += 1;
            !asks.is_multiple_of(ASKS_PER_READING) || has_time()
        }
    }

    pub(super) fn of_blocked_caller(self, timeout: Duration) -> Limits {
        Limits { slice: timeout, stall: if self.is_simulated { Duration::ZERO } else { Self::CALLER_STALL } }
    }

    /// A future spins in short slices, between which its executor runs other tasks.
    pub(super) fn of_future(self) -> Limits {
        let slice = Duration::from_micros(if self.in_process { 5 } else { 200 });
        Limits {
            slice,
            stall: if self.crowded && self.in_process { Duration::ZERO } else { Self::CALLER_STALL },
        }
    }

    /// The scheduler may be taking its core from the caller's computation, so it spins the least, and not
    /// at all in the background, where sockets have buffers to keep the link busy.
    pub(super) fn of_scheduler(self, is_in_background: impl FnOnce() -> bool) -> Limits {
        let stall =
            if self.crowded || is_in_background() { Duration::ZERO } else { Duration::from_micros(50) };
        Limits { slice: Duration::from_micros(500), stall }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spun {
    Reached,
    OutOfTime,
    Stalled,
}

/// Drives until `goal` holds or a limit is met. Other threads get the lock between passes.
#[inline]
pub(super) fn spin(state: &mut Guard, limits: Limits, goal: impl Fn(&State) -> bool) -> Spun {
    let (mut fruitful, mut fruitless, mut started) = (0_u32, 0_u32, None);
    let mut must_yield = state.patience.crowded;
    loop {
        let moved = state.pass();
        if goal(state) {
            state.stalled_since = None;
            return Spun::Reached;
        }
        let is_reading_due = if moved {
            (fruitful, fruitless) = (fruitful.saturating_add(1), 0);
            (state.stalled_since, must_yield) = (None, state.patience.crowded);
            fruitful > FREE_PASSES
        } else {
            fruitless += 1;
            must_yield || limits.stall.is_zero() || fruitless.is_multiple_of(PASSES_PER_READING)
        };
        if is_reading_due {
            let now = state.read_clock();
            let since = |then| Duration::from_nanos(now.saturating_sub(then));
            if !moved {
                let stalled = since(*state.stalled_since.get_or_insert(now));
                if stalled >= limits.stall {
                    return Spun::Stalled;
                }
                must_yield |= stalled >= YIELD_AFTER;
            }
            if since(*started.get_or_insert(now)) >= limits.slice {
                return Spun::OutOfTime;
            }
        }
        if must_yield && !moved {
            state.unlocked(std::thread::yield_now);
        } else {
            state.bump();
        }
    }
}

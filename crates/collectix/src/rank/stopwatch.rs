//! A rank's clock. Every call reads it, so it is the processor's counter where that can be trusted.

use std::sync::LazyLock;

use quanta::Clock;

/// A countdown is asked this many times for each reading of the clock.
const ASKS_PER_READING: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct Stopwatch {
    clock: &'static Clock,
    started: u64,
}

impl Stopwatch {
    pub fn start() -> Self {
        static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);
        Self { clock: &CLOCK, started: CLOCK.raw() }
    }

    #[inline]
    pub fn nanos(self) -> u64 {
        self.clock.delta_as_nanos(self.started, self.clock.raw())
    }

    /// A function that is true until it has been asked for about so many nanoseconds.
    #[inline]
    pub fn countdown(self, nanos: u64) -> impl FnMut() -> bool {
        let (mut asks, mut end) = (0_u32, None);
        move || {
            asks += 1;
            nanos > 0
                && (!asks.is_multiple_of(ASKS_PER_READING) || {
                    let now = self.nanos();
                    now < *end.get_or_insert(now + nanos)
                })
        }
    }
}

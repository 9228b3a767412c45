//! The real clock. Every call reads it, so it is the processor's counter where that can be trusted.

use std::sync::OnceLock;

use quanta::Clock;

/// The clock, and its counter at the start.
static CLOCK: OnceLock<(Clock, u64)> = OnceLock::new();

/// Starts the clock. The first call in a process calibrates the counter, which takes from 1 to 200 ms.
pub(crate) fn start() {
    CLOCK.get_or_init(|| {
        let clock = Clock::new();
        let started = clock.raw();
        (clock, started)
    });
}

/// Nanoseconds since the clock was started, or zero before that.
#[inline]
pub(crate) fn now_ns() -> u64 {
    CLOCK.get().map_or(0, |(clock, started)| clock.delta_as_nanos(*started, clock.raw()))
}

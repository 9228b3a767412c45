//! The real clock. Every call reads it, so it is the processor's counter where that can be trusted.

use std::sync::LazyLock;

use quanta::Clock;

/// Nanoseconds since the first reading in this process.
#[inline]
pub(crate) fn now_ns() -> u64 {
    static CLOCK: LazyLock<(Clock, u64)> = LazyLock::new(|| {
        let clock = Clock::new();
        let started = clock.raw();
        (clock, started)
    });
    let (clock, started) = &*CLOCK;
    clock.delta_as_nanos(*started, clock.raw())
}

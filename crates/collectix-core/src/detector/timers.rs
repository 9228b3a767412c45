//! The clock that deadlines go by.

use std::time::Duration;

/// The longest time between two ticks while a call is pending.
pub const LONGEST_TICK: Duration = Duration::from_millis(700);
/// A tick that is later than this means that this rank was stopped. The rest of that time is not counted, because
/// it is not the peers' fault.
const LATENESS: Duration = Duration::from_millis(400);

/// The time, which moves only at a tick, and how soon the next tick is needed.
#[derive(Default)]
pub struct Timers {
    now: Duration,
    next_tick: Duration,
    last_tick_ns: u64,
}

impl Timers {
    pub fn begin_tick(&mut self, now_ns: u64) {
        let elapsed = Duration::from_nanos(now_ns - std::mem::replace(&mut self.last_tick_ns, now_ns));
        self.now += elapsed.min(self.next_tick + LATENESS);
        self.next_tick = LONGEST_TICK;
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn next_tick(&self) -> Duration {
        self.next_tick
    }

    pub fn tick_within(&mut self, delay: Duration) {
        self.next_tick = self.next_tick.min(delay);
    }

    /// Whether `delay` has passed since a moment. If not, a tick is asked for by the time that it will have.
    pub fn has_passed(&mut self, since: Duration, delay: Duration) -> bool {
        let left = since.saturating_add(delay).saturating_sub(self.now);
        if !left.is_zero() {
            self.tick_within(left);
        }
        left.is_zero()
    }

    /// As [`Self::has_passed`], and sets `since` to the present if it is unset.
    pub fn has_lasted(&mut self, since: &mut Option<Duration>, delay: Duration) -> bool {
        self.has_passed(*since.get_or_insert(self.now), delay)
    }
}

//! The moment at which a wait gives up.

use std::time::{Duration, Instant};

/// A timeout beyond this would overflow the clock.
const FOR_EVER: Duration = Duration::from_secs(1 << 32);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now() + timeout.min(FOR_EVER))
    }

    pub fn never() -> Self {
        Self::after(FOR_EVER)
    }

    pub fn extended(self, by: Duration) -> Self {
        Self(self.0 + by)
    }

    pub fn instant(self) -> Instant {
        self.0
    }

    pub fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// How long to sleep between polls: ever longer, and no more once the deadline has passed.
    pub fn pauses(self) -> impl Iterator<Item = Duration> {
        std::iter::successors(Some(FIRST_PAUSE), |pause| Some(LONGEST_PAUSE.min(2 * *pause)))
            .map_while(move |pause| (!self.has_passed()).then(|| pause.min(self.left())))
    }
}

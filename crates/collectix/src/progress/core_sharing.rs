//! Notices that a rank shares its core with the peer that it waits for.
//!
//! When another program, such as a data loader, takes a core, the kernel may put two ranks on one. Spinning then only
//! delays the peer, and the rank should yield as soon as it has nothing to do. But a rank that shares its core with
//! the other program must not yield, because it would lose a whole time slice. The two cases differ in what a yield
//! brings: in the first, the core soon comes back, and the awaited frame has arrived.

use std::time::Duration;

/// A yield that takes longer has given the core to a thread that keeps it for a time slice.
const LONGEST_YIELD_TO_PEER: Duration = Duration::from_micros(500);
/// How many waits yield at once after the first sign of sharing. Each further sign doubles that, up to the most.
const FEWEST_WAITS: u32 = 4;
const MOST_WAITS: u32 = 1024;

#[derive(Default)]
pub(super) struct CoreSharing {
    /// How many more waits yield at once. The next one spins again, which shows whether the core is still shared.
    waits_left: u32,
    /// What `waits_left` was last set to, or zero if the core has since been found not to be shared.
    run: u32,
}

/// What a spinner did while it waited for one piece of progress.
#[derive(Clone, Copy, Default)]
pub(super) struct Yields {
    pub count: u32,
    pub time: Duration,
}

impl CoreSharing {
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.waits_left > 0
    }

    /// Takes note of a wait that has ended in progress.
    #[inline]
    pub fn record_wait(&mut self, yields: Yields) {
        let is_quick = yields.time < LONGEST_YIELD_TO_PEER;
        if is_quick && self.is_shared() {
            self.waits_left -= 1;
        } else if is_quick && (1..=2).contains(&yields.count) {
            // The kernel may pick the yielding thread again, so the peer may need a second offer.
            self.run = (2 * self.run).clamp(FEWEST_WAITS, MOST_WAITS);
            self.waits_left = self.run;
        } else {
            self.forget();
        }
    }

    /// Goes back to spinning first.
    #[inline]
    pub fn forget(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TO_PEER: Yields = Yields { count: 1, time: Duration::from_micros(2) };
    const TO_LOADER: Yields = Yields { count: 1, time: Duration::from_millis(3) };
    const TO_NOBODY: Yields = Yields { count: 40, time: Duration::from_micros(12) };
    const NONE: Yields = Yields { count: 0, time: Duration::ZERO };

    /// How many of so many waits spin first.
    fn spinning(sharing: &mut CoreSharing, waits: usize, yields: Yields) -> usize {
        let spins = |_: &usize| {
            let spins = !sharing.is_shared();
            sharing.record_wait(yields);
            spins
        };
        (0..waits).filter(spins).count()
    }

    #[test]
    fn a_rank_that_shares_its_core_with_its_peer_hardly_ever_spins() {
        assert!(spinning(&mut CoreSharing::default(), 10_000, TO_PEER) < 20);
    }

    #[test]
    fn any_other_rank_always_spins_first() {
        for yields in [TO_LOADER, TO_NOBODY, NONE] {
            assert_eq!(spinning(&mut CoreSharing::default(), 10_000, yields), 10_000);
        }
    }

    #[test]
    fn a_rank_loses_one_time_slice_at_most_when_it_is_moved_beside_another_program() {
        let mut sharing = CoreSharing::default();
        spinning(&mut sharing, 10_000, TO_PEER);
        assert!(sharing.is_shared());
        assert_eq!(spinning(&mut sharing, 100, TO_LOADER), 99);
    }

    #[test]
    fn a_rank_spins_again_when_it_has_a_core_to_itself() {
        let mut sharing = CoreSharing::default();
        spinning(&mut sharing, 10_000, TO_PEER);
        spinning(&mut sharing, MOST_WAITS as usize, NONE);
        assert_eq!(spinning(&mut sharing, 100, NONE), 100);
    }
}

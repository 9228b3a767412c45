//! Random choices that a seed decides.

use std::ops::Range;

use crate::world;

/// A random number in `range`. In a simulation the seed decides it, and each process has a sequence of its own.
/// Outside one it differs from run to run, so the same program serves in both. It is not fit for secrets.
///
/// # Panics
///
/// If the range is empty.
#[track_caller]
pub fn random(range: Range<u64>) -> u64 {
    assert!(!range.is_empty(), "there is no number in {range:?} to choose");
    world::with(|world| world.program_rng().u64(range.clone())).unwrap_or_else(|| fastrand::u64(range))
}

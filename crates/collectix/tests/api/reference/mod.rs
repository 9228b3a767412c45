//! The right answers, computed in sequence and without the library.

mod case;
mod number;
mod random;

use collectix::Algorithm::{self, *};
use collectix::{Error, ErrorKind, Group, ReduceOp};
use collectix_core::algorithm::Collective::{self, *};

pub use self::case::{Case, Form};
pub use self::number::{OPERATORS, accepts};
pub use self::random::Random;

/// More than a sender may have in flight, in elements of four bytes.
pub const BEYOND_WINDOW: usize = (6 << 20) / 4 + 1;

/// The algorithms that the documentation lists for a collective.
pub fn algorithms(collective: Collective) -> &'static [Algorithm] {
    match collective {
        AllReduce => &[
            Ring,
            RecursiveDoubling,
            HalvingDoubling,
            Bcube,
            BinomialTree,
            DoubleBinaryTree,
            Direct,
            Bruck,
            TwoLevel,
        ],
        Reduce => &[Ring, HalvingDoubling, BinomialTree, DoubleBinaryTree, Direct],
        Broadcast => &[Ring, BinomialTree, DoubleBinaryTree, Direct, TwoLevel],
        AllGather => &[Ring, RecursiveDoubling, Bcube, Direct, Bruck],
        Gather | Scatter => &[BinomialTree, Direct],
        ReduceScatter => &[Ring, HalvingDoubling, Bcube, Direct, Bruck, Pairwise],
        AllToAll => &[Direct, Bruck, Pairwise],
        Scan | ExclusiveScan => &[Ring, RecursiveDoubling],
        Barrier => &[BinomialTree, Dissemination, TwoLevel],
    }
}

/// `len` elements that repeat `pattern`. Copying is quick even in a build that is not optimised.
pub fn tile<T: Copy>(pattern: &[T], len: usize) -> Vec<T> {
    let mut elements = pattern.repeat(len.div_ceil(pattern.len().max(1)));
    elements.truncate(len);
    elements
}

/// Data that shows a wrong sender or offset. Its period is prime, and so fits no segment or round.
pub fn message(label: usize, len: usize) -> Vec<u32> {
    tile(&(0..len.min(251)).map(|index| (label * 1000 + index) as u32).collect::<Vec<_>>(), len)
}

#[track_caller]
pub fn assert_healthy(group: &Group) {
    let sum = group.all_reduce(vec![group.rank() as u32 + 1], ReduceOp::Sum).wait().unwrap();
    assert_eq!(sum, [(1..=group.size() as u32).sum::<u32>()]);
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, phrases: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}

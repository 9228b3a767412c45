//! The names of collectives and algorithms. Their codes travel in frames, so new ones go last.

use std::str::FromStr;

use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::name::{self, UnknownName};

/// An operation that all ranks of a group call together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
pub enum Collective {
    /// Every rank gets the reduction of all vectors.
    AllReduce,
    /// The root gets the reduction of all vectors.
    Reduce,
    /// Every rank gets the root's vector.
    Broadcast,
    /// Every rank gets every rank's part.
    AllGather,
    /// The root gets every rank's part.
    Gather,
    /// Every rank gets its part of the root's vector.
    Scatter,
    /// Every rank gets its part of the reduction of all vectors.
    ReduceScatter,
    /// Every rank gets its part of every rank's vector.
    AllToAll,
    /// Every rank gets the reduction over the ranks up to and including itself.
    Scan,
    /// Every rank but the first gets the reduction over the ranks below it.
    ExclusiveScan,
    /// No rank leaves before all have entered.
    Barrier,
}

impl Collective {
    /// Every collective, in the order of their codes.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Whether the collective applies an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::Scan | Self::ExclusiveScan
        )
    }

    /// Whether the caller names a root.
    #[inline]
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

/// A pattern of messages that carries out a collective.
///
/// A cost model picks one for each call, so naming one is for experiments and benchmarks. Each works
/// for any number of ranks, but only for the collectives that it lists. Names parse and print in
/// snake case, such as `halving_doubling`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(test, derive(VariantArray))]
#[non_exhaustive]
#[repr(u8)]
pub enum Algorithm {
    /// Each rank streams to the next: the fewest bytes and peers, in the most steps. For long vectors
    /// in `all_reduce`, `all_gather`, `reduce_scatter`, `broadcast`, `reduce` and the scans.
    Ring,
    /// Ranks exchange all they have over doubling distances: the fewest steps. For short vectors in
    /// `all_reduce`, `all_gather` and the scans.
    RecursiveDoubling,
    /// Ranks halve their share at each step, then double it back: few steps and, on a power of two
    /// of ranks, the fewest bytes. For `all_reduce`, `reduce` and `reduce_scatter`.
    HalvingDoubling,
    /// Like halving and doubling, in groups whose sizes are the factors of the number of ranks. For
    /// `all_reduce`, `all_gather` and `reduce_scatter`.
    Bcube,
    /// One tree of logarithmic depth: the fewest messages. For short vectors in `broadcast`, `reduce`,
    /// `gather`, `scatter` and `all_reduce`, and for `barrier`.
    BinomialTree,
    /// Two pipelined trees that carry half of the vector each. For long vectors on many ranks in
    /// `broadcast`, `reduce` and `all_reduce`.
    DoubleBinaryTree,
    /// Data goes straight to the rank that needs it. For all collectives but the scans and `barrier`.
    Direct,
    /// Doubling distances around a ring: logarithmic steps on any number of ranks. For `all_gather`,
    /// `reduce_scatter` and `all_reduce`, and for `all_to_all` with short, equal parts.
    Bruck,
    /// Every two ranks meet once and swap. For `all_to_all` and `reduce_scatter`.
    Pairwise,
    /// Signals over doubling distances: the fewest steps for `barrier`.
    Dissemination,
    /// Shared memory within each host, and as little as possible between hosts. For `all_reduce`,
    /// `broadcast` and `barrier`, and for a compressed `reduce_scatter`.
    TwoLevel,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Ring,
        Self::RecursiveDoubling,
        Self::HalvingDoubling,
        Self::Bcube,
        Self::BinomialTree,
        Self::DoubleBinaryTree,
        Self::Direct,
        Self::Bruck,
        Self::Pairwise,
        Self::Dissemination,
        Self::TwoLevel,
    ];

    /// The inverse of `as u8`. The highest bit is a flag of the signature, and is ignored.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code & 0x7f)).copied()
    }
}

impl FromStr for Algorithm {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        name::parse("algorithm", Self::ALL, text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_codes_round_trip() {
        for &algorithm in Algorithm::VARIANTS {
            assert_eq!(algorithm.to_string().to_uppercase().parse(), Ok(algorithm));
            assert_eq!(Algorithm::from_code(algorithm as u8), Some(algorithm));
        }
        assert_eq!(Algorithm::from_code(u8::MAX), None);
        assert_eq!("double_binary_tree".parse(), Ok(Algorithm::DoubleBinaryTree));
        assert_eq!(Collective::AllToAll.to_string(), "all_to_all");
    }
}

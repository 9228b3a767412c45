//! Which of a layer's features each rank holds.

use std::ops::Range;

use candle_core::Tensor;

use crate::Result;
use crate::error::refuse;

/// How a tensor-parallel layer divides its features among the ranks.
///
/// Each rank gets consecutive features. If they do not divide evenly, the first ranks get one more: three ranks
/// hold 4, 3 and 3 of 10. A row-parallel layer must be split like the column-parallel layer that feeds it.
///
/// ```
/// use collectix_train::candle::Split;
///
/// let mlp = Split::new();
/// // 12 heads of 64 features, with queries, keys and values in one weight.
/// let qkv = Split::new().heads(12).fused([768, 768, 768]);
/// let attention_output = Split::new().heads(12);
/// // Grouped-query attention. Each of 8 key-value heads stays with its 4 query heads.
/// let grouped_qkv = Split::new().heads(8).fused([4096, 1024, 1024]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Split {
    heads: Option<usize>,
    parts: Option<Vec<usize>>,
}

impl Split {
    /// Divides the features as evenly as possible.
    pub fn new() -> Self {
        Self::default()
    }

    /// Treats the features as `heads` blocks of equal size, and gives each rank whole blocks.
    #[must_use]
    pub fn heads(self, heads: usize) -> Self {
        Self { heads: Some(heads), ..self }
    }

    /// Treats the weight as several weights end to end, with these numbers of features, and divides each on its own.
    /// A rank holds its share of the first, then its share of the second, and so on.
    #[must_use]
    pub fn fused(self, parts: impl IntoIterator<Item = usize>) -> Self {
        Self { parts: Some(parts.into_iter().collect()), ..self }
    }

    pub(super) fn assign(&self, features: usize, ranks: usize) -> Result<Assignment> {
        let parts = self.parts.clone().unwrap_or_else(|| vec![features]);
        if parts.is_empty() || parts.iter().copied().try_fold(0, usize::checked_add) != Some(features) {
            refuse!("the fused parts {parts:?} do not add up to the weight's {features} features");
        }
        let mut ranges = vec![Vec::new(); ranks];
        let mut start = 0;
        for part in parts {
            let (blocks, unit) = self.heads.map_or((part, "features"), |heads| (heads, "heads"));
            if blocks < ranks {
                refuse!("{blocks} {unit} cannot be divided among {ranks} ranks: each needs at least one");
            }
            if part < blocks || part % blocks != 0 {
                refuse!("{part} features cannot be divided into {blocks} heads of equal size");
            }
            for (rank, own) in ranges.iter_mut().enumerate() {
                let len = (blocks / ranks + usize::from(rank < blocks % ranks)) * (part / blocks);
                own.push(start..start + len);
                start += len;
            }
        }
        Ok(Assignment { ranges, features })
    }
}

/// A [`Split`] applied to a number of features and ranks. Every feature belongs to exactly one rank.
#[derive(Debug)]
pub(super) struct Assignment {
    /// For each rank, its range of each fused part. No range is empty.
    ranges: Vec<Vec<Range<usize>>>,
    features: usize,
}

impl Assignment {
    pub(super) fn features(&self) -> usize {
        self.features
    }

    pub(super) fn features_of(&self, rank: usize) -> usize {
        self.ranges[rank].iter().map(Range::len).sum()
    }

    /// A contiguous copy of `rank`'s features along `dim`. It shares no memory with `whole`.
    pub(super) fn cut(&self, whole: &Tensor, dim: usize, rank: usize) -> candle_core::Result<Tensor> {
        let views = self.ranges[rank].iter().map(|range| whole.narrow(dim, range.start, range.len()));
        // `contiguous` may return a view, and `copy` duplicates all the storage behind one.
        Tensor::cat(&views.collect::<candle_core::Result<Vec<_>>>()?, dim)?.force_contiguous()
    }

    /// Makes whole rows out of `shards`, which holds rank 0's share of every row, then rank 1's, and so on.
    pub(super) fn join<T: Copy>(&self, mut shards: &[T], whole: &mut [T]) {
        for ranges in &self.ranges {
            for row in whole.chunks_exact_mut(self.features) {
                for range in ranges {
                    let (piece, rest) = shards.split_at(range.len());
                    row[range.clone()].copy_from_slice(piece);
                    shards = rest;
                }
            }
        }
    }
}

//! Where a plan's chunks lie in memory, round by round. All quantities are in elements.
//!
//! A plan runs once for each round. Rounds share no element, so they need no ordering among
//! themselves, and scratch memory has to hold a round, not the vector.

use std::sync::Arc;

use crate::plan::Chunks;

/// The lengths of a call's chunks.
#[derive(Clone, Debug)]
pub enum Layout {
    /// This many elements in all. Each round takes a stretch of them and cuts it into equal chunks.
    Flat(usize),
    /// This many elements in each chunk. Each round takes a stretch of every chunk.
    Even(usize),
    /// As `Even`, with a length for each chunk.
    Uneven(Parts),
}

impl Layout {
    /// How many elements the whole buffer has in a group of so many ranks.
    #[inline]
    pub(crate) fn elements(&self, ranks: usize) -> usize {
        match self {
            Self::Flat(count) => *count,
            Self::Even(part) => part.saturating_mul(ranks),
            Self::Uneven(parts) => parts.total(),
        }
    }
}

/// Consecutive parts of differing lengths.
#[derive(Clone, Debug)]
pub struct Parts {
    /// Where each part starts, then where the last one ends.
    bounds: Arc<Vec<usize>>,
}

impl Parts {
    /// Lays the lengths end to end, unless their sum overflows.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Option<Self> {
        let mut bounds = vec![0_usize];
        for length in lengths {
            bounds.push(bounds[bounds.len() - 1].checked_add(length)?);
        }
        Some(Self { bounds: bounds.into() })
    }

    /// The sum of the lengths.
    pub fn total(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    /// Where a part starts. The part after the last starts at the end.
    pub fn start(&self, part: usize) -> usize {
        self.bounds[part]
    }

    /// The length of one part.
    pub fn length(&self, part: usize) -> usize {
        self.bounds[part + 1] - self.bounds[part]
    }

    /// The length of each part.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.bounds.windows(2).map(|pair| pair[1] - pair[0])
    }
}

/// Contiguous elements of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The position of the first within the whole vector.
    pub in_vector: usize,
    /// Its position within a scratch area that holds one round.
    pub in_round: usize,
    pub len: usize,
}

/// A layout cut into rounds.
#[derive(Debug)]
pub(crate) struct Rounds {
    layout: Layout,
    chunks: usize,
    /// How many elements a round takes: of the whole vector if the layout is flat, and otherwise of each chunk.
    stride: usize,
    count: usize,
    /// Clears the low bits of a position at which a vector is cut.
    alignment_mask: usize,
}

impl Rounds {
    /// Cuts so that a round holds about `budget` elements. Two ranks that agree on a chunk's length
    /// cut it alike, whatever else they know. A flat vector, or a part, is cut only at multiples of `grain`, which is a
    /// power of two.
    pub fn new(layout: Layout, chunks: usize, budget: usize, grain: usize) -> Self {
        let (longest, budget) = match &layout {
            Layout::Flat(count) => (*count, budget),
            Layout::Even(part) => (*part, budget / chunks),
            Layout::Uneven(parts) => (parts.lengths().max().unwrap_or(0), budget / chunks),
        };
        let alignment_mask = !(grain - 1);
        let stride = longest.min(budget.max(grain) & alignment_mask);
        let count = if stride == longest { 1 } else { longest.div_ceil(stride) };
        Self { layout, chunks, stride, count, alignment_mask }
    }

    /// The number of rounds. There is at least one, so that even an empty call is compared between ranks.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether there is one round, in which any chunks make one extent.
    pub fn is_contiguous(&self) -> bool {
        self.count == 1 && !matches!(self.layout, Layout::Uneven(_))
    }

    /// The size of a scratch area.
    pub fn capacity(&self) -> usize {
        if matches!(self.layout, Layout::Flat(_)) { self.stride } else { self.stride * self.chunks }
    }

    /// Where a buffer that begins with `chunk` begins within the vector.
    pub fn origin(&self, chunk: usize) -> usize {
        match &self.layout {
            Layout::Flat(_) => 0,
            Layout::Even(part) => chunk * part,
            Layout::Uneven(parts) => parts.bounds[chunk],
        }
    }

    /// How much the chunks hold in one round.
    #[inline(always)]
    pub fn len(&self, round: usize, chunks: &Chunks) -> usize {
        match &self.layout {
            Layout::Flat(_) => self.extent(round, chunks, 0).len,
            Layout::Even(part) => self.share(round, *part) * chunks.len(),
            Layout::Uneven(parts) => self.uneven_len(parts, round, chunks),
        }
    }

    /// The contiguous elements that follow the first `offset` of the chunks in one round.
    #[inline(always)]
    pub fn extent(&self, round: usize, chunks: &Chunks, offset: usize) -> Extent {
        match &self.layout {
            Layout::Flat(count) => {
                let share = self.share(round, *count);
                let start = self.flat_bound(share, chunks.start) + offset;
                let len = self.flat_bound(share, chunks.end) - start;
                Extent { in_vector: round * self.stride + start, in_round: start, len }
            }
            Layout::Even(part) if self.count == 1 => {
                let start = chunks.start * part + offset;
                Extent { in_vector: start, in_round: start, len: chunks.end * part - start }
            }
            _ => self.strided_span(round, chunks, offset),
        }
    }

    fn uneven_len(&self, parts: &Parts, round: usize, chunks: &Chunks) -> usize {
        chunks.clone().map(|chunk| self.share(round, parts.length(chunk))).sum()
    }

    fn strided_span(&self, round: usize, chunks: &Chunks, mut offset: usize) -> Extent {
        let share = |chunk| self.share(round, self.origin(chunk + 1) - self.origin(chunk));
        let mut chunk = chunks.start;
        if let Layout::Even(_) = self.layout {
            (chunk, offset) = (chunk + offset / share(chunk), offset % share(chunk));
        }
        while offset >= share(chunk) && chunk + 1 < chunks.end {
            (chunk, offset) = (chunk + 1, offset - share(chunk));
        }
        Extent {
            in_vector: self.origin(chunk) + round * self.stride + offset,
            in_round: chunk * self.stride + offset,
            len: share(chunk) - offset,
        }
    }

    /// The elements that one round takes of a vector or chunk of this length.
    #[inline]
    fn share(&self, round: usize, length: usize) -> usize {
        length.saturating_sub(round * self.stride).min(self.stride)
    }

    #[inline]
    fn flat_bound(&self, share: usize, chunk: usize) -> usize {
        match chunk {
            0 => 0,
            _ if chunk == self.chunks => share,
            _ => (share as u64 * chunk as u64 / self.chunks as u64) as usize & self.alignment_mask,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Walks a split of the chunks into two steps through every round.
    fn positions(rounds: &Rounds, split: usize) -> Vec<usize> {
        let mut visited = Vec::new();
        for round in 0..rounds.count() {
            let mut in_scratch = Vec::new();
            for chunks in [0..split, split..rounds.chunks] {
                let mut offset = 0;
                while offset < rounds.len(round, &chunks) {
                    let extent = rounds.extent(round, &chunks, offset);
                    let taken = extent.len.min(3);
                    visited.extend(extent.in_vector..extent.in_vector + taken);
                    in_scratch.extend(extent.in_round..extent.in_round + taken);
                    offset += taken;
                }
            }
            assert!(in_scratch.is_sorted_by(|a, b| a < b));
            assert!(in_scratch.iter().all(|&position| position < rounds.capacity()));
        }
        visited.sort_unstable();
        visited
    }

    #[test]
    fn rounds_visit_every_element_once() {
        let uneven = Parts::new([0, 17, 1, 0, 6]).unwrap();
        let layouts = [(Layout::Flat(0), 0), (Layout::Flat(3), 3), (Layout::Flat(101), 101)]
            .into_iter()
            .chain([(Layout::Even(0), 0), (Layout::Even(13), 65), (Layout::Uneven(uneven), 24)]);
        for (layout, total) in layouts {
            for (budget, grain) in [(1, 1), (7, 1), (20, 1), (1000, 1), (1, 4), (21, 4)] {
                for split in 1..5 {
                    let rounds = Rounds::new(layout.clone(), 5, budget, grain);
                    assert_eq!(positions(&rounds, split), (0..total).collect::<Vec<_>>(), "{rounds:?}");
                }
            }
        }
    }

    #[test]
    fn lengths_that_overflow_are_refused() {
        assert!(Parts::new([usize::MAX, 1]).is_none());
    }
}

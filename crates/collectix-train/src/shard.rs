//! Which rank updates which weights.
//!
//! Every bucket is cut at the same fractions, so the ranks carry equal loads in each collective. A rank
//! never gives up what it has, because its optimiser has state for it. A lost rank's part is divided
//! between its two neighbours, which keeps every part contiguous.

use std::ops::Range;

use crate::layout::ModelLayout;

/// A run of one parameter's elements that this rank updates. Without [sharding](crate::Options::sharded)
/// it is the whole parameter.
///
/// A piece never changes, so it can be the key of an optimiser's state. When a rank is lost, its neighbours
/// get new pieces beside those that they have.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    parameter: usize,
    range: Range<usize>,
}

impl Piece {
    /// The parameter's place in the list that was given at the start.
    pub fn parameter(&self) -> usize {
        self.parameter
    }

    /// The elements, counted through the flattened parameter.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

/// The denominator of the fractions.
const WHOLE: u64 = 1 << 48;

pub(crate) struct Shard {
    /// World ranks. Member `i` has the fractions from `cuts[i]` to `cuts[i + 1]`.
    members: Vec<usize>,
    cuts: Vec<u64>,
    me: usize,
    /// This rank's pieces, oldest first.
    pub pieces: Vec<Piece>,
}

impl Shard {
    /// `me` is an index of `members`.
    pub fn new(layout: &ModelLayout, members: Vec<usize>, me: usize) -> Self {
        let count = members.len() as u128;
        let cuts = Vec::from_iter((0..=count).map(|cut| (cut * u128::from(WHOLE)).div_ceil(count) as u64));
        let pieces = cut_pieces(layout, cuts[me]..cuts[me + 1]).collect();
        Self { members, cuts, me, pieces }
    }

    pub fn member_count(&self) -> usize {
        self.members.len()
    }

    /// Divides the lost ranks' parts among `survivors`, which must be in their old order.
    pub fn redistribute(&mut self, layout: &ModelLayout, survivors: Vec<usize>, me: usize) {
        let mut old = self.members.iter().zip(self.cuts.windows(2));
        let kept = survivors.iter().map(|survivor| {
            let (_, part) = old.find(|(member, _)| *member == survivor).expect("a group only shrinks");
            part[0]..part[1]
        });
        let kept = Vec::from_iter(kept);
        let between = kept.windows(2).map(|pair| pair[0].end.midpoint(pair[1].start));
        let cuts = Vec::from_iter([0].into_iter().chain(between).chain([WHOLE]));
        for added in [cuts[me]..kept[me].start, kept[me].end..cuts[me + 1]] {
            self.pieces.extend(cut_pieces(layout, added));
        }
        (self.members, self.cuts, self.me) = (survivors, cuts, me);
    }

    /// This rank's part of a bucket of `len` elements.
    pub fn own(&self, len: usize) -> Range<usize> {
        scale(self.cuts[self.me]..self.cuts[self.me + 1], len)
    }

    /// The length of every member's part.
    pub fn lengths(&self, len: usize) -> Vec<usize> {
        self.cuts.windows(2).map(|part| scale(part[0]..part[1], len).len()).collect()
    }
}

fn scale(fractions: Range<u64>, len: usize) -> Range<usize> {
    let at = |fraction| (u128::from(fraction) * len as u128 / u128::from(WHOLE)) as usize;
    at(fractions.start)..at(fractions.end)
}

fn cut_pieces(layout: &ModelLayout, fractions: Range<u64>) -> impl Iterator<Item = Piece> {
    layout.slots().filter_map(move |(parameter, slot)| {
        let part = scale(fractions.clone(), layout.buckets[slot.bucket].len);
        let (start, end) = (part.start.max(slot.range.start), part.end.min(slot.range.end));
        (start < end).then(|| Piece { parameter, range: start - slot.range.start..end - slot.range.start })
    })
}

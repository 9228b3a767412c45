//! The second half of a sharded step: every rank's updated weights go to all.

use std::iter::zip;
use std::mem::take;
use std::ops::Range;

use super::{Phase, Synchronizer};
use crate::large_vec::LargeVec;
use crate::pace::{CALL_COST, Pacer};
use crate::parameter::check_counts;
use crate::{Piece, Result, Values, values};

impl Synchronizer {
    /// Ends a [sharded](crate::Options::sharded) step: gives every rank the pieces that the others have
    /// updated. `weights` has all parameters, in their order. Without sharding there is nothing to do.
    ///
    /// If a rank is lost before all have its pieces, the survivors keep those as they were before the step,
    /// unless they have a [second copy](crate::Options::second_copy).
    /// Weights that are not a slice or a `Vec` are [copied whole](Values), on the polling thread.
    #[doc = cancel_safety!(step)]
    pub async fn gather<V: Values>(&mut self, weights: impl IntoIterator<Item = V>) -> Result<()> {
        self.expect("gather", &[Phase::Idle, Phase::Updating])?;
        let mut weights = Vec::from_iter(weights);
        check_counts("gather", &weights, &self.layout.specs)?;
        if !self.options.sharded {
            return Ok(());
        }
        self.gather_from(&mut weights).await?;
        let guard = self.run();
        for (parameter, slot) in self.layout.slots() {
            let gathered = &self.buckets[slot.bucket].values[slot.range.clone()];
            values::write(&mut weights[parameter], gathered, &mut self.pacer).await?;
        }
        self.phase = guard.end(Phase::Idle);
        Ok(())
    }

    /// Gathers the weights into the buckets, which overwrites the gradients. `source` is asked for each of this rank's
    /// pieces. If a rank is lost it is asked again, for those and for the new ones.
    pub(crate) async fn gather_from(&mut self, source: &mut impl PieceSource) -> Result<()> {
        self.is_averaged.fill(false);
        let guard = self.run();
        loop {
            self.read_pieces(source).await?;
            let attempt = self.exchange().await;
            if self.elastic.confirm(attempt).await?.is_some() {
                self.phase = guard.end(Phase::Idle);
                return Ok(());
            }
        }
    }

    async fn read_pieces(&mut self, source: &mut impl PieceSource) -> Result<()> {
        self.adopt_lost_pieces();
        let is_supplier = self.shard.is_supplier();
        for (update, contents) in zip(&mut self.updates, &self.layout.buckets) {
            let len = if is_supplier { self.shard.own(contents.len).len() } else { 0 };
            update.set_shared_len(len, &self.elastic.internal, &mut self.pacer).await;
        }
        for piece in self.shard.pieces.iter().filter(|_| is_supplier) {
            let slot = self.layout.locate(piece);
            let offset = slot.range.start - self.shard.own(self.layout.buckets[slot.bucket].len).start;
            let target = &mut self.updates[slot.bucket][offset..][..slot.range.len()];
            source.read(piece, target, &mut self.pacer).await?;
        }
        Ok(())
    }

    async fn exchange(&mut self) -> Result<()> {
        let mut works = Vec::new();
        for (index, contents) in self.layout.buckets.iter().enumerate() {
            let (part, mut whole) = (take(&mut self.updates[index]), take(&mut self.buckets[index].values));
            // The buffer is empty if an attempt has failed, since that did not give it back.
            whole.set_shared_len(contents.len, &self.elastic.internal, &mut self.pacer).await;
            let lengths = self.shard.lengths(contents.len);
            works.push(self.elastic.internal.all_gather_uneven_into(part, whole, &lengths));
            self.pacer.spend(CALL_COST).await;
        }
        for (index, work) in works.into_iter().enumerate() {
            (self.updates[index], self.buckets[index].values) = work.await?;
            self.sort_parts(index).await?;
        }
        Ok(())
    }

    /// The parts arrive in the order of their suppliers. That is not the bucket's order once a second copy stands in for a lost rank.
    async fn sort_parts(&mut self, index: usize) -> Result<()> {
        let values = &mut self.buckets[index].values;
        let mut parts = self.shard.supplies(values.len());
        parts.retain(|part| !part.is_empty());
        if parts.is_sorted_by_key(|part| part.start) {
            return Ok(());
        }
        let (mut sorted, mut rest) =
            (LargeVec::shared(values.len(), &self.elastic.internal).await?, &values[..]);
        for part in parts {
            let (target, source);
            (target, (source, rest)) = (&mut sorted[part.clone()], rest.split_at(part.len()));
            let copy = |slice: Range<usize>| target[slice.clone()].copy_from_slice(&source[slice]);
            self.pacer.for_slices(part.len(), copy).await;
        }
        *values = sorted;
        Ok(())
    }
}

/// Where a gather gets this rank's updated weights.
pub(crate) trait PieceSource {
    async fn read(&mut self, piece: &Piece, target: &mut [f32], pacer: &mut Pacer) -> Result<()>;
}

impl<V: Values> PieceSource for Vec<V> {
    async fn read(&mut self, piece: &Piece, target: &mut [f32], pacer: &mut Pacer) -> Result<()> {
        values::read(&mut self[piece.parameter()], piece.range().start, target, pacer).await
    }
}

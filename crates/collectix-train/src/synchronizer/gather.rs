//! The second half of a sharded step: every rank's updated weights go to all.

use std::iter::zip;
use std::mem::take;

use super::{Phase, Synchronizer};
use crate::error::refuse;
use crate::pace::{CALL_COST, Pacer};
use crate::{Piece, Result, Values, values};

impl Synchronizer {
    /// Ends a [sharded](crate::Options::sharded) step: gives every rank the pieces that the others have
    /// updated. `weights` has all parameters, in their order. Without sharding there is nothing to do.
    ///
    /// If a rank is lost before all have its pieces, the survivors keep those as they were before the step.
    /// Weights that are not a slice or a `Vec` are [copied whole](Values), on the polling thread.
    #[doc = cancel_safety!(step)]
    pub async fn gather<V: Values>(&mut self, weights: impl IntoIterator<Item = V>) -> Result<()> {
        self.expect("gather", &[Phase::Idle, Phase::Updating])?;
        let (mut weights, specs) = (Vec::from_iter(weights), &self.layout.specs);
        if weights.len() != specs.len() {
            refuse!("gather: there are {} weights, for {} parameters", weights.len(), specs.len());
        }
        if let Some((values, spec)) =
            zip(&weights, specs).find(|(values, spec)| values.element_count() != spec.len())
        {
            refuse!("gather: there are {} weights for {spec}", values.element_count());
        }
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
        for (update, contents) in zip(&mut self.updates, &self.layout.buckets) {
            update
                .set_shared_len(self.shard.own(contents.len).len(), &self.elastic.internal, &mut self.pacer)
                .await;
        }
        for piece in &self.shard.pieces {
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
        }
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

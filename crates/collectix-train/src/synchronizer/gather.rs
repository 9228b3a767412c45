//! The second half of a sharded step: every rank's updated weights go to all.

use std::iter::zip;
use std::mem::take;

use super::{Phase, Synchronizer};
use crate::error::refuse;
use crate::{Piece, Result, Values};

impl Synchronizer {
    /// Ends a [sharded](crate::Options::sharded) step: gives every rank the pieces that the others have
    /// updated. `weights` has all parameters, in their order. Without sharding there is nothing to do.
    ///
    /// If a rank is lost before all have its pieces, the survivors keep those as they were before the step.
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
        // Borrowed mutably, so that the future is `Send` for weights that are not `Sync`.
        let own = &mut weights;
        self.gather_with(move |piece, target| {
            target.copy_from_f32(&own[piece.parameter()].to_f32()?[piece.range()])
        })
        .await?;
        self.gathered().try_for_each(|(parameter, values)| weights[parameter].copy_from_f32(values))
    }

    /// Gathers into the buckets, whose gradients are spent. `read` is asked for each of this rank's pieces,
    /// and again, for more of them, after a rank is lost.
    pub(crate) async fn gather_with(
        &mut self,
        mut read: impl FnMut(&Piece, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        self.is_averaged.fill(false);
        let running = self.run();
        loop {
            self.stage(&mut read)?;
            let attempt = self.exchange().await;
            if self.crew.settle(attempt).await?.is_some() {
                self.phase = running.end(Phase::Idle);
                return Ok(());
            }
        }
    }

    /// The weights of each trained parameter, after a gather.
    pub(crate) fn gathered(&self) -> impl Iterator<Item = (usize, &[f32])> {
        self.layout
            .slots()
            .map(|(parameter, slot)| (parameter, &self.buckets[slot.bucket].values[slot.range.clone()]))
    }

    fn stage(&mut self, read: &mut impl FnMut(&Piece, &mut [f32]) -> Result<()>) -> Result<()> {
        self.inherit();
        for (update, contents) in zip(&mut self.updates, &self.layout.buckets) {
            update.resize(self.shard.own(contents.len).len(), 0.0);
        }
        self.shard.pieces.iter().try_for_each(|piece| {
            let slot = self.layout.locate(piece);
            let offset = slot.range.start - self.shard.own(self.layout.buckets[slot.bucket].len).start;
            read(piece, &mut self.updates[slot.bucket][offset..][..slot.range.len()])
        })
    }

    async fn exchange(&mut self) -> Result<()> {
        let mut works = Vec::new();
        for (index, contents) in self.layout.buckets.iter().enumerate() {
            let (part, mut whole) = (take(&mut self.updates[index]), take(&mut self.buckets[index].values));
            // An attempt that failed has kept the memory.
            whole.resize(contents.len, 0.0);
            works.push(self.crew.private.all_gather_uneven_into(
                part,
                whole,
                &self.shard.lengths(contents.len),
            ));
        }
        for (index, work) in works.into_iter().enumerate() {
            (self.updates[index], self.buckets[index].values) = work.await?;
        }
        Ok(())
    }
}

//! One fragment of the model: its shared weights, and the arithmetic that moves them.

use std::iter::zip;
use std::ops::Range;

use collectix::Group;

use super::DiLoCo;
use crate::bucket::Bucket;
use crate::large_vec::LargeVec;
use crate::layout::{BucketLayout, ModelLayout};
use crate::pace::Pacer;
use crate::state::{Array, Context, Holder, stored_dtype};
use crate::{Options, Result};

pub(crate) struct Fragment {
    /// Trained parameters, which lie end to end in the vectors below.
    pub contents: BucketLayout,
    /// These two are the same on every rank, bit for bit.
    pub shared: LargeVec<f32>,
    pub momentum: LargeVec<f32>,
    /// Holds how far this rank's weights are behind the shared ones, and after an exchange the mean of that.
    pub bucket: Bucket,
}

/// Cuts the trained parameters into `count` runs of about equal size. Some are empty if the parameters are few or large.
pub(crate) fn divide(layout: &ModelLayout, count: usize) -> Vec<BucketLayout> {
    let total: usize = layout.buckets.iter().map(|bucket| bucket.len).sum();
    let (mut runs, mut start) = (Vec::from_iter((0..count).map(|_| BucketLayout::default())), 0);
    for (parameter, slot) in layout.slots() {
        let middle = start + slot.range.len() / 2;
        let run = &mut runs[(middle as u128 * count as u128 / (total as u128 + 1)) as usize];
        run.parameters.push(parameter);
        run.len += slot.range.len();
        start += slot.range.len();
    }
    runs
}

impl Fragment {
    pub async fn new(contents: BucketLayout, group: &Group, options: &Options) -> Result<Self> {
        let zeros = || LargeVec::zeroed(contents.len, group);
        let bucket = Bucket::new(zeros().await?, options.wire, options.survive);
        Ok(Self { shared: zeros().await?, momentum: zeros().await?, bucket, contents })
    }

    /// Makes the shared weights this rank's own.
    pub async fn adopt(&mut self, holder: &mut impl Holder, context: &mut Context<'_>) -> Result<()> {
        self.visit(holder, context, |shared, own, _| *shared = *own).await.map(drop)
    }

    /// Fills the bucket with the shared weights less this rank's own, which is its *outer gradient*.
    pub async fn measure(&mut self, holder: &mut impl Holder, context: &mut Context<'_>) -> Result<()> {
        self.visit(holder, context, |shared, own, gradient| *gradient = *shared - *own).await.map(drop)
    }

    /// Leaves in the bucket the mean of the sums that it has received from so many ranks.
    pub async fn commit(&mut self, ranks: usize, context: &mut Context<'_>) -> Result<()> {
        let (mut bucket, len) = (std::mem::take(&mut self.bucket), self.contents.len);
        let divide = move || {
            bucket.commit(0..len, (ranks as f32).recip(), 1.0);
            bucket
        };
        self.bucket = context.convert(len, divide).await?;
        Ok(())
    }

    /// Moves the shared weights against the mean outer gradient, which is in the bucket.
    pub async fn descend(&mut self, settings: &DiLoCo, pacer: &mut Pacer) {
        let DiLoCo { learning_rate, momentum: decay, .. } = *settings;
        let (shared, momentum, gradient) =
            (&mut self.shared[..], &mut self.momentum[..], &self.bucket.values[..]);
        let update = |slice: Range<usize>| {
            let state = zip(&mut shared[slice.clone()], &mut momentum[slice.clone()]);
            for ((weight, momentum), gradient) in zip(state, &gradient[slice]) {
                *momentum = decay * *momentum + gradient;
                *weight -= learning_rate * (gradient + decay * *momentum);
            }
        };
        pacer.for_slices(gradient.len(), update).await;
    }

    /// Sets the shared weights to the mean of the ranks' own, given the mean outer gradient in the bucket.
    pub async fn move_to_mean(&mut self, pacer: &mut Pacer) {
        let (shared, gradient) = (&mut self.shared[..], &self.bucket.values[..]);
        let update =
            |slice: Range<usize>| crate::bucket::add(&mut shared[slice.clone()], -1.0, &gradient[slice]);
        pacer.for_slices(gradient.len(), update).await;
    }

    /// Overwrites this rank's weights with `local_share` of themselves, and the rest of the shared ones.
    pub async fn mix(
        &mut self,
        local_share: f32,
        holder: &mut impl Holder,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let mix = |shared: &mut f32, own: &mut f32, _: &mut f32| match local_share {
            // Even an infinite weight is then replaced, so that all ranks have the same bits.
            0.0 => *own = *shared,
            _ => *own = *shared + local_share * (*own - *shared),
        };
        let (mixed, mut arrays) = (self.visit(holder, context, mix).await?, Vec::new());
        for (&parameter, weights) in zip(&self.contents.parameters, mixed) {
            let spec = &context.specs[parameter];
            let (dtype, shape) = (stored_dtype(&spec.dtype)?, spec.shape.clone());
            arrays.push(context.convert(spec.len(), move || Array::from_f32(dtype, shape, &weights)).await?);
        }
        holder.write_weights(&self.contents.parameters, arrays, context).await
    }

    /// Calls `visit` with each shared weight, a copy of this rank's own, and its place in the bucket. Returns the copies.
    async fn visit(
        &mut self,
        holder: &mut impl Holder,
        context: &mut Context<'_>,
        visit: impl Fn(&mut f32, &mut f32, &mut f32),
    ) -> Result<Vec<LargeVec<f32>>> {
        self.bucket.values.set_len(self.contents.len, context.pacer).await;
        let (mut copies, mut start) = (Vec::new(), 0);
        for array in holder.read_weights(&self.contents.parameters, context).await? {
            let mut own = LargeVec::from(context.convert(array.len(), move || array.to_f32()).await??);
            let (shared, bucket, len) =
                (&mut self.shared[start..], &mut self.bucket.values[start..], own.len());
            let visit_slice = |slice: Range<usize>| {
                let weights = zip(&mut shared[slice.clone()], &mut own[slice.clone()]);
                zip(weights, &mut bucket[slice]).for_each(|((shared, own), slot)| visit(shared, own, slot));
            };
            context.pacer.for_slices(len, visit_slice).await;
            copies.push(own);
            start += len;
        }
        Ok(copies)
    }
}

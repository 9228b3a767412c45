//! Taking in gradients, and sending each bucket as soon as it and those before it are full.
//!
//! All ranks must send the buckets in one order. At first that is the layout's. After that it is the order in which
//! they were filled in the last step, averaged over the ranks. Each bucket has a collective of its own, so the order
//! changes no bit of the result.

use super::{Phase, Synchronizer};
use crate::bucket::{add, assign};
use crate::error::refuse;
use crate::layout::{ModelLayout, Slot};
use crate::pace::{CALL_COST, run_unpaced};
use crate::{Result, Values};

/// How far the present pass and its step have come.
pub(super) struct Pass {
    pub samples: usize,
    /// For each parameter, whether this pass has pushed or skipped it.
    pub is_done: Vec<bool>,
    /// For each bucket, how many of its parameters this pass has neither pushed nor skipped.
    missing: Vec<usize>,
    /// For each parameter, whether any pass of the step has given it a gradient.
    pub is_used: Vec<bool>,
    pub samples_in_step: u64,
    /// The buckets, in the order in which they are sent.
    order: Vec<usize>,
    pub buckets_sent: usize,
    /// For each bucket, how many others were full before it in the step's last pass. All are zero without such a pass.
    pub lateness: Vec<u64>,
    buckets_filled: u64,
}

impl Pass {
    pub fn new(layout: &ModelLayout) -> Self {
        Self {
            samples: 0,
            is_done: vec![false; layout.specs.len()],
            missing: vec![0; layout.buckets.len()],
            is_used: vec![false; layout.specs.len()],
            samples_in_step: 0,
            order: (0..layout.buckets.len()).collect(),
            buckets_sent: 0,
            lateness: vec![0; layout.buckets.len()],
            buckets_filled: 0,
        }
    }

    /// Goes back to the layout's order, which is the one that a newcomer knows.
    pub fn forget_order(&mut self) {
        self.order.sort_unstable();
    }

    /// `lateness` is the sum over all ranks.
    pub fn end_step(&mut self, lateness: &[u64]) {
        self.order.sort_by_key(|&bucket| lateness[bucket]);
        self.lateness.fill(0);
        self.is_used.fill(false);
        (self.samples_in_step, self.buckets_sent) = (0, 0);
    }
}

impl Synchronizer {
    /// Opens a pass over this many samples whose gradients stay on this rank until a later pass of the step.
    /// Ranks may differ in how many of these they make.
    pub fn accumulate(&mut self, samples: usize) -> Result<()> {
        self.open("accumulate", samples, Phase::Accumulating)
    }

    /// Opens the step's last pass, over this many samples. Its gradients travel as they come.
    pub fn begin(&mut self, samples: usize) -> Result<()> {
        self.open("begin", samples, Phase::Sending)
    }

    /// Hands in a parameter's gradient: the mean over the pass's samples. It is copied, and this does not wait
    /// for another rank. In a pass of no samples it counts for nothing, even if it is NaN.
    ///
    /// Any order will do, but the most overlaps if it is the same in every step, and goes from the last parameter
    /// to the first.
    ///
    /// This call is not async: the caller's thread copies the gradient, and prepares any bucket that is now full.
    pub fn push(&mut self, parameter: usize, gradient: &(impl Values + ?Sized)) -> Result<()> {
        let slot = self.empty_slot("push", parameter)?;
        let gradient = gradient.to_f32()?;
        if gradient.len() != slot.range.len() {
            refuse!(
                "push: the gradient has {} elements, for {}",
                gradient.len(),
                self.layout.specs[parameter]
            );
        }
        if self.pass.samples > 0 {
            let (sums, weight) =
                (&mut self.buckets[slot.bucket].values[slot.range], self.pass.samples as f32);
            match std::mem::replace(&mut self.pass.is_used[parameter], true) {
                true => add(sums, weight, &gradient),
                false => assign(sums, weight, &gradient),
            }
        }
        self.mark_done(parameter, slot.bucket);
        Ok(())
    }

    /// Says that this pass has no gradient for a parameter. [`finish`](Self::finish) assumes so for all that
    /// were not pushed, but until then they hold up their bucket and those behind it. As with
    /// [`push`](Self::push), the caller's thread prepares any bucket that is now full.
    pub fn skip(&mut self, parameter: usize) -> Result<()> {
        let slot = self.empty_slot("skip", parameter)?;
        self.mark_done(parameter, slot.bucket);
        Ok(())
    }

    pub(super) fn open(&mut self, call: &str, samples: usize, phase: Phase) -> Result<()> {
        self.expect(call, &[Phase::Idle, Phase::Accumulating])?;
        self.expect_prepared(call)?;
        self.phase = phase;
        self.is_averaged.fill(false);
        self.pass.samples = samples;
        self.pass.samples_in_step += samples as u64;
        self.pass.is_done.fill(false);
        if phase == Phase::Sending && samples > 0 {
            self.pass.lateness.fill(self.buckets.len() as u64);
            self.pass.buckets_filled = 0;
        }
        for (missing, contents) in self.pass.missing.iter_mut().zip(&self.layout.buckets) {
            *missing = contents.parameters.len();
        }
        Ok(())
    }

    fn empty_slot(&self, call: &str, parameter: usize) -> Result<Slot> {
        self.expect(call, &[Phase::Accumulating, Phase::Sending])?;
        let slot = self.layout.find(parameter)?;
        if self.pass.is_done[parameter] {
            refuse!("{call}: this pass has had {:?} already", self.layout.specs[parameter].name);
        }
        Ok(slot)
    }

    fn mark_done(&mut self, parameter: usize, bucket: usize) {
        self.pass.is_done[parameter] = true;
        self.pass.missing[bucket] -= 1;
        if self.phase != Phase::Sending {
            return;
        }
        if self.pass.missing[bucket] == 0 && self.pass.samples > 0 {
            self.pass.lateness[bucket] = self.pass.buckets_filled;
            self.pass.buckets_filled += 1;
        }
        while self.pass.order.get(self.pass.buckets_sent).is_some_and(|&next| self.pass.missing[next] == 0) {
            run_unpaced(self.send_next());
        }
    }

    pub(super) async fn send_next(&mut self) {
        self.adopt_lost_pieces();
        let (index, group) = (self.pass.order[self.pass.buckets_sent], self.step_group().clone());
        let (bucket, contents) = (&mut self.buckets[index], &self.layout.buckets[index]);
        for &unused in contents.parameters.iter().filter(|&&parameter| !self.pass.is_used[parameter]) {
            let values = &mut bucket.values[self.layout.slot(unused).range.clone()];
            self.pacer.for_slices(values.len(), |slice| values[slice].fill(0.0)).await;
        }
        let lengths = self.options.scatters().then(|| self.shard.lengths(contents.len));
        bucket.send(&group, lengths.as_deref(), &mut self.pacer).await;
        self.pass.buckets_sent += 1;
        self.pacer.spend(CALL_COST).await;
    }
}

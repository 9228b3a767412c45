//! The end of a step: from the ranks' sums to the clipped average.

use std::iter::zip;
use std::mem::take;

use collectix::ReduceOp;

use super::boundary::Agenda;
use super::{Phase, Synchronizer};
use crate::Result;
use crate::bucket::Bucket;
use crate::pace::{CALL_COST, LONGEST_POLL};

/// The outcome of a step. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    completed: u64,
    samples: u64,
    norm: Option<f64>,
}

impl Step {
    /// How many steps have been completed, with this one. One that had no samples does not count.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// The samples of all ranks together. Zero means that every rank has run out of batches.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The norm of the averaged gradient before clipping, if [`clip_norm`](crate::Options::clip_norm) is set.
    /// If it is not finite then nothing was clipped, and the update is best left out.
    pub fn norm(&self) -> Option<f64> {
        self.norm
    }
}

/// Sums over all ranks.
struct Totals {
    samples: u64,
    /// For each parameter, how many ranks had a gradient.
    users: Vec<u64>,
    /// For each bucket, how late it was full.
    lateness: Vec<u64>,
    agenda: [u64; Agenda::COUNTS],
    squares: Option<f64>,
}

impl Synchronizer {
    /// Sends what has not left yet, and ends when the average is in [`gradients`](Self::gradients).
    ///
    /// Every rank calls it in every step, also one that has run out of batches, and applies the update like
    /// the others. With [`survive`](crate::Options::survive), it ends a step on all survivors or on none.
    #[doc = cancel_safety!(step)]
    pub async fn finish(&mut self) -> Result<Step> {
        self.expect("finish", &[Phase::Idle, Phase::Accumulating, Phase::Sending])?;
        self.expect_prepared("finish")?;
        self.is_averaged.fill(false);
        let guard = self.run();
        let totals = loop {
            let attempt = self.reduce().await;
            if self.outer.is_some() {
                break attempt?;
            }
            match self.elastic.confirm(attempt).await? {
                Some(totals) => break totals,
                None => self.pass.buckets_sent = 0,
            }
        };
        let step = self.commit(totals).await?;
        let owes_gather = self.options.sharded && step.samples > 0;
        self.phase = guard.end(if owes_gather { Phase::Updating } else { Phase::Idle });
        Ok(step)
    }

    async fn reduce(&mut self) -> Result<Totals> {
        while self.pass.buckets_sent < self.buckets.len() {
            self.send_next().await;
        }
        let mut counts = Vec::from_iter(self.pass.is_used.iter().map(|&is_used| u64::from(is_used)));
        counts.extend(&self.pass.lateness);
        counts.extend(self.agenda_counts());
        counts.push(self.pass.samples_in_step);
        let counts = self.step_group().all_reduce(counts, ReduceOp::Sum);

        let mut squares = self.options.clip_norm.map(|_| 0.0);
        for index in 0..self.buckets.len() {
            self.buckets[index].receive().await?;
            if let Some(squares) = &mut squares {
                *squares += self.pass_over(index, |bucket| bucket.sum_of_squares()).await?;
            }
            self.pacer.spend(CALL_COST).await;
        }
        if let Some(squares) = squares.as_mut().filter(|_| self.options.scatters()) {
            [*squares] = self.elastic.internal.all_reduce([*squares], ReduceOp::Sum).await?;
        }
        let mut users = counts.await?;
        let samples = users.pop().expect("the counts end with the samples");
        let agenda =
            users.split_off(users.len() - Agenda::COUNTS).try_into().expect("that many were split off");
        let lateness = users.split_off(self.layout.specs.len());
        Ok(Totals { samples, users, lateness, agenda, squares })
    }

    async fn commit(&mut self, totals: Totals) -> Result<Step> {
        let Totals { samples, users, lateness, agenda, squares } = totals;
        let divisor = samples.max(1) as f64;
        let norm = squares.map(|squares| squares.sqrt() / divisor);
        let clip = match norm.zip(self.options.clip_norm) {
            Some((norm, limit)) if norm.is_finite() && norm > limit => limit / norm,
            _ => 1.0,
        };
        // An update whose norm is not finite is meant to be left out.
        let applied = if norm.is_none_or(f64::is_finite) { clip as f32 } else { 0.0 };
        for index in 0..self.buckets.len() {
            let len = self.layout.buckets[index].len;
            let own = if self.options.scatters() { self.shard.own(len) } else { 0..len };
            let factor = (clip / divisor) as f32;
            self.pass_over(index, move |bucket| bucket.commit(own, factor, applied)).await?;
        }
        zip(&mut self.is_averaged, users).for_each(|(is_averaged, users)| *is_averaged = users > 0);
        self.pass.end_step(&lateness);
        if self.outer.is_some() {
            // These totals are this rank's own, and the ranks must count their steps alike.
            self.steps += 1;
        } else {
            self.agenda.update(agenda);
            self.steps += u64::from(samples > 0);
        }
        Ok(Step { completed: self.steps, samples, norm })
    }

    /// Makes one pass over a bucket's elements, on another thread if the bucket is large.
    async fn pass_over<R: Send + 'static>(
        &mut self,
        index: usize,
        pass: impl FnOnce(&mut Bucket) -> R + Send + 'static,
    ) -> Result<R> {
        let len = self.layout.buckets[index].len;
        if len <= LONGEST_POLL {
            let result = pass(&mut self.buckets[index]);
            self.pacer.spend(len).await;
            return Ok(result);
        }
        let mut bucket = take(&mut self.buckets[index]);
        let (result, bucket) =
            self.elastic.internal.run_on_worker(move || (pass(&mut bucket), bucket)).await?;
        self.buckets[index] = bucket;
        Ok(result)
    }
}

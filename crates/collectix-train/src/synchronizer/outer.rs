//! The outer steps of DiLoCo, which happen between the steps of training.
//!
//! A fragment *leaves*, its exchange is *completed*, which moves the shared weights, and then it is *mixed* into each
//! rank's own. It leaves and is mixed at fixed steps. Its exchange may be completed earlier, for a checkpoint or a
//! newcomer, and that changes no bit of the result.

use collectix::ReduceOp;

use super::{Phase, Synchronizer};
use crate::diloco::{Exchange, Outer, Progress};
use crate::error::refuse;
use crate::state::{Context, Holder};
use crate::{Result, State};

/// The exchanges have a lane of their own, so that a metric need not wait for one.
const LANE: &str = "collectix-train outer exchange";

impl Synchronizer {
    /// Under [DiLoCo](crate::Options::diloco), gives every rank the mean of the ranks' trained weights, with the same bits.
    /// All ranks call it, between steps: when training ends, and before an evaluation. Otherwise it does nothing.
    ///
    /// It waits for an exchange of the whole model, which is rounded as [`wire`](crate::Options::wire) says.
    #[doc = cancel_safety!(step)]
    pub async fn average_weights(&mut self, mut state: State<'_>) -> Result<()> {
        state.check("average_weights", &self.layout.specs)?;
        self.average_weights_of(&mut state).await
    }

    pub(crate) async fn average_weights_of(&mut self, holder: &mut impl Holder) -> Result<()> {
        self.expect("average_weights", &[Phase::Idle])?;
        let Some(count) = self.outer.as_ref().map(|outer| outer.fragments.len()) else { return Ok(()) };
        let guard = self.run();
        self.mix_last_fragment(holder).await?;
        for fragment in 0..count {
            self.send_fragment(fragment, holder).await?;
            self.receive_fragment().await?;
            let (outer, mut context) = self.outer_context();
            outer.fragments[fragment].move_to_mean(context.pacer).await;
            outer.fragments[fragment].mix(0.0, holder, &mut context).await?;
        }
        self.phase = guard.end(Phase::Idle);
        Ok(())
    }

    /// Refuses a step that the ranks would take without ever exchanging it.
    pub(super) fn expect_prepared(&self, call: &str) -> Result<()> {
        if self.outer.as_ref().is_some_and(|outer| outer.prepared != Some(self.steps)) {
            refuse!("{call}: with `diloco`, every step starts with `next_step`");
        }
        Ok(())
    }

    /// Mixes in the last fragment if its delay is over. The first time, it takes the shared weights from the model.
    pub(super) async fn mix_if_due(&mut self, holder: &mut impl Holder) -> Result<()> {
        let Some(outer) = &self.outer else { return Ok(()) };
        match outer.progress {
            Some(Progress { departed, .. })
                if self.steps < departed + outer.settings.delay_steps() as u64 =>
            {
                Ok(())
            }
            Some(_) => self.mix_last_fragment(holder).await,
            None => {
                let (departed, (outer, mut context)) = (self.steps, self.outer_context());
                for fragment in &mut outer.fragments {
                    fragment.adopt(holder, &mut context).await?;
                }
                outer.progress = Some(Progress { departed, unmixed: None });
                Ok(())
            }
        }
    }

    /// Sends the fragment that leaves at this step, if there is one and it has not left yet.
    pub(super) async fn send_if_due(&mut self, holder: &mut impl Holder) -> Result<()> {
        let (Some(outer), step) = (&mut self.outer, self.steps) else { return Ok(()) };
        let has_left = outer.progress.is_some_and(|progress| progress.departed == step);
        outer.prepared = Some(step);
        let Some(fragment) = outer.settings.departure(step).filter(|_| !has_left) else { return Ok(()) };
        // A checkpoint that was written under other settings may have left one unmixed.
        self.mix_last_fragment(holder).await?;
        self.send_fragment(fragment, holder).await?;
        self.outer_context().0.progress = Some(Progress { departed: step, unmixed: Some(fragment) });
        self.mix_if_due(holder).await
    }

    /// Waits for the fragment that is on its way, if there is one, and moves its shared weights.
    pub(super) async fn complete_exchange(&mut self) -> Result<()> {
        if let Some(fragment) = self.receive_fragment().await? {
            let (outer, context) = self.outer_context();
            outer.fragments[fragment].descend(&outer.settings, context.pacer).await;
        }
        Ok(())
    }

    async fn mix_last_fragment(&mut self, holder: &mut impl Holder) -> Result<()> {
        self.complete_exchange().await?;
        let (outer, mut context) = self.outer_context();
        let unmixed = outer.progress.as_mut().and_then(|progress| progress.unmixed.take());
        match unmixed.and_then(|fragment| outer.fragments.get_mut(fragment)) {
            Some(fragment) => fragment.mix(outer.settings.local_share, holder, &mut context).await,
            None => Ok(()),
        }
    }

    async fn send_fragment(&mut self, fragment: usize, holder: &mut impl Holder) -> Result<()> {
        let (outer, mut context) = self.outer_context();
        outer.fragments[fragment].measure(holder, &mut context).await?;
        self.start_exchange(fragment).await;
        Ok(())
    }

    async fn start_exchange(&mut self, fragment: usize) {
        let (lane, counts) = (self.elastic.internal.lane(LANE), self.agenda_counts().to_vec());
        let (outer, context) = self.outer_context();
        outer.fragments[fragment].bucket.send(&lane, None, context.pacer).await;
        outer.exchange =
            Some(Exchange { fragment, ranks: lane.size(), counts: lane.all_reduce(counts, ReduceOp::Sum) });
    }

    /// Leaves the mean outer gradient in its fragment's bucket, and returns that fragment. If a rank is lost, the survivors
    /// exchange theirs again.
    async fn receive_fragment(&mut self) -> Result<Option<usize>> {
        while let Some(outer) = &mut self.outer
            && let Some(Exchange { fragment, ranks, counts }) = outer.exchange.take()
        {
            let bucket = &mut outer.fragments[fragment].bucket;
            let attempt = async {
                bucket.receive().await?;
                Ok(counts.await?)
            };
            let attempt = attempt.await;
            let Some(counts) = self.elastic.confirm(attempt).await? else {
                self.start_exchange(fragment).await;
                continue;
            };
            self.agenda.update(counts.try_into().expect("a sum has the length of its terms"));
            let (outer, mut context) = self.outer_context();
            outer.fragments[fragment].commit(ranks, &mut context).await?;
            return Ok(Some(fragment));
        }
        Ok(None)
    }

    fn outer_context(&mut self) -> (&mut Outer, Context<'_>) {
        let (outer, _, context) = self.split();
        (outer.expect("the caller has checked the option"), context)
    }
}

//! Writing a checkpoint. The group's first rank collects the state and writes it as one file.

use std::sync::Arc;

use super::Synchronizer;
use super::boundary::Stop;
use crate::checkpoint::FileError;
use crate::elastic::world_ranks;
use crate::state::format::{self, Recipe};
use crate::state::{Holder, OptimizerState, Snapshot};
use crate::{Result, Sampler};

const WRITER: usize = 0;

impl Synchronizer {
    /// A checkpoint stays due until one is on disk. So it is put off while the last one is being written, and is
    /// written again if its writer dies.
    pub(super) fn is_checkpoint_due(&self) -> bool {
        let is_due = |every: u64| self.steps / every > self.agenda.saved_step / every;
        !self.agenda.is_writing
            && self.options.checkpoints.as_ref().is_some_and(|&(_, every)| is_due(every as u64))
    }

    /// Ends when a checkpoint of this step is on disk, whichever ranks die meanwhile.
    pub(super) async fn write_checkpoint(&mut self, holder: &mut impl Holder) -> Result<(), Stop> {
        loop {
            self.start_checkpoint(holder).await?;
            if self.await_checkpoint().await? {
                return Ok(());
            }
        }
    }

    /// Copies the state, and leaves the rest to the writer's worker.
    pub(super) async fn start_checkpoint(&mut self, holder: &mut impl Holder) -> Result<()> {
        let optimizer = loop {
            if !self.options.sharded {
                break None;
            }
            let attempt = self.collect_shards(holder).await;
            if let Some(shards) = self.elastic.confirm(attempt).await? {
                break Some(shards);
            }
        };
        self.agenda.is_writing = true;
        if self.group().rank() != WRITER {
            return Ok(());
        }

        let mut state = self.read_optimizer(holder).await?;
        let weights = holder.read_weights(&mut self.context()).await?;
        let (step, layout, recipe) = (self.steps, Arc::clone(&self.layout), self.recipe(holder));
        let (folder, keep) = (self.folder().clone(), self.options.keep_checkpoints);
        let path = folder.path(step);
        let write = move || {
            if let Some(shards) = optimizer {
                state.merge(shards);
                state = state.join(&layout.whole_pieces(), &layout.specs);
            }
            let file = format::encode_checkpoint(
                &Snapshot { step, weights, optimizer: state },
                &layout.specs,
                &recipe,
            );
            folder.write(step, &file.map_err(|cause| FileError::new(&folder.path(step), cause))?, keep)
        };
        self.writer.start(&self.elastic.internal, (step, path), write).await;
        Ok(())
    }

    /// Gives the writer the parts of the optimiser's state that it does not hold itself.
    async fn collect_shards(&mut self, holder: &mut impl Holder) -> Result<OptimizerState> {
        self.adopt_lost_pieces();
        let is_sender = self.shard.is_supplier() && self.group().rank() != WRITER;
        let own = if is_sender { self.read_optimizer(holder).await? } else { OptimizerState::default() };
        self.deliver(move |rank| if rank == WRITER { own.clone() } else { OptimizerState::default() }).await
    }

    /// Waits for the writer, and gives every rank its failure, or else whether it has saved this step.
    pub(super) async fn await_checkpoint(&mut self) -> Result<bool, Stop> {
        self.writer.wait().await;
        let own = (self.writer.written, self.writer.failure.take());
        let (written, failure) = loop {
            let attempt = self.elastic.internal.patient().broadcast_value(Some(&own), WRITER).await;
            if let Some(outcome) = self.elastic.confirm(attempt.map_err(Into::into)).await? {
                break outcome;
            }
        };
        (self.agenda.is_writing, self.agenda.has_write_failed) = (false, false);
        let is_saved = written == Some(self.steps);
        if is_saved || failure.is_some() {
            self.agenda.saved_step = self.steps;
        }
        match failure {
            Some(failure) => Err(Stop::Together(failure.on_rank(world_ranks(self.group())[WRITER]))),
            None => Ok(is_saved),
        }
    }

    pub(super) fn folder(&self) -> &crate::checkpoint::Folder {
        &self.options.checkpoints.as_ref().expect("the caller has checked the option").0
    }

    pub(super) fn recipe(&self, holder: &impl Holder) -> Recipe {
        Recipe {
            optimizer: holder.contents().join(", "),
            sampler: self.options.sampler.as_ref().map(Sampler::describe),
        }
    }
}

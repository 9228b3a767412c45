//! Writing a checkpoint. The group's first rank collects the state and writes it as one file. With some options, every
//! rank also writes a [file of its own](super::exchange_state).

use std::iter::zip;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Synchronizer;
use super::boundary::Stop;
use crate::checkpoint::{FileError, Member};
use crate::elastic::world_ranks;
use crate::state::format::{self, Recipe};
use crate::state::{Holder, OptimizerState, Snapshot};
use crate::{Result, Sampler};

pub(super) const WRITER: usize = 0;

impl Synchronizer {
    /// A checkpoint stays due until one is on disk. So it is put off while the last one is being written, and is
    /// written again if its writer dies.
    pub(super) fn is_checkpoint_due(&self) -> bool {
        let is_due = |every: u64| self.steps / every > self.agenda.attempted_step / every;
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
        self.complete_exchange().await?;
        let shards = loop {
            if !self.options.sharded {
                break None;
            }
            let attempt = self.collect_shards(holder).await;
            if let Some(shards) = self.elastic.confirm(attempt).await? {
                break Some(shards);
            }
        };
        self.agenda.is_writing = true;
        let (member, own) = (Member::of(self.group()), self.read_rank_state(holder).await?);
        let mut whole =
            if member.rank == WRITER { Some(self.read_own_state(holder, true).await?) } else { None };
        if let Some(whole) = whole.as_mut().filter(|_| own.is_some()) {
            self.mark_with_run(whole)?;
        }
        if own.is_none() && whole.is_none() {
            return Ok(());
        }

        let (step, layout, recipe) = (self.steps, Arc::clone(&self.layout), self.recipe(holder));
        let (folder, keep, written_step) =
            (self.folder().clone(), self.options.keep_checkpoints, self.agenda.written_step);
        let target = if whole.is_some() {
            (Some(step), folder.path(step))
        } else {
            (None, folder.rank_path(step, member))
        };
        let path = target.1.clone();
        let write = move || {
            let encode = |snapshot: &Snapshot| {
                format::encode_checkpoint(snapshot, &layout.specs, &recipe)
                    .map_err(|cause| FileError::new(&path, cause))
            };
            if let Some(own) = own {
                folder.write_rank_file(step, member, &encode(&own)?)?;
                folder.remove_old_rank_files(written_step, keep);
            }
            let Some(mut whole) = whole else { return Ok(()) };
            if let Some(shards) = shards {
                whole.optimizer.merge(shards);
                whole.optimizer = whole.optimizer.join(&layout.whole_pieces(), &layout.specs);
            }
            folder.write(step, &encode(&whole)?, keep)
        };
        self.writer.start(&self.elastic.internal, target, write).await;
        Ok(())
    }

    /// Gives the writer the parts of the optimiser's state that it does not hold itself.
    async fn collect_shards(&mut self, holder: &mut impl Holder) -> Result<OptimizerState> {
        self.adopt_lost_pieces();
        let is_sender = self.shard.is_supplier() && self.group().rank() != WRITER;
        let own = if is_sender { self.read_optimizer(holder).await? } else { OptimizerState::default() };
        self.deliver(move |rank| if rank == WRITER { own.clone() } else { OptimizerState::default() }).await
    }

    /// Waits for every rank's write. Gives all ranks the first failure, or else whether this step has been saved.
    pub(super) async fn await_checkpoint(&mut self) -> Result<bool, Stop> {
        self.writer.wait().await;
        let own = (self.writer.written, self.writer.failure.take());
        let outcomes = self.gather_from_survivors(&own).await?;
        let is_saved = outcomes[WRITER].0 == Some(self.steps);
        let failure = zip(outcomes, world_ranks(self.group()))
            .find_map(|((_, failure), rank)| Some(failure?.on_rank(rank)));
        (self.agenda.is_writing, self.agenda.has_write_failed) = (false, false);
        if is_saved {
            self.agenda.note_written(self.steps);
        } else if failure.is_some() {
            self.agenda.attempted_step = self.steps;
        }
        failure.map_or(Ok(is_saved), |failure| Err(Stop::Together(failure)))
    }

    /// The values of the group's members, of which some may have been lost meanwhile. It waits for slow disks.
    pub(super) async fn gather_from_survivors<V>(&mut self, own: &V) -> Result<Vec<V>>
    where
        V: Serialize + DeserializeOwned + Send + 'static,
    {
        loop {
            let attempt = self.elastic.internal.patient().all_gather_value(own).await;
            if let Some(values) = self.elastic.confirm(attempt.map_err(Into::into)).await? {
                return Ok(values);
            }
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

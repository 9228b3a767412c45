//! Giving every rank the state that it needs, from a live rank or from a checkpoint.
//!
//! One rank broadcasts what all hold alike. A sharded optimiser's state is divided evenly among the present ranks,
//! and each part goes straight from a rank that has it to the ranks that need it.

use std::mem::take;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::Synchronizer;
use super::boundary::Stop;
use super::meeting::Attendee;
use crate::checkpoint::FileError;
use crate::elastic::world_ranks;
use crate::large_vec::LargeVec;
use crate::shard::Shard;
use crate::state::{Holder, OptimizerState, Snapshot, format};
use crate::{Error, Result};

/// Where the state comes from.
pub(super) enum Source {
    Rank(usize),
    /// Only the rank that has read the file has its `contents`.
    Checkpoint {
        reader: usize,
        contents: Option<Snapshot>,
    },
}

/// What a rank has been sent, and has not yet put into its model and optimiser.
pub(super) struct Handover {
    /// `None` if this rank has all that it needs.
    snapshot: Option<Snapshot>,
    shard: Shard,
    /// The checkpoint that it came from, and the world rank that read it.
    file: Option<(PathBuf, usize)>,
}

impl Synchronizer {
    /// Has the newest checkpoint that any rank can see read by that rank. The inner error is the same on every rank.
    pub(super) async fn find_checkpoint(
        &mut self,
        holder: &mut impl Holder,
    ) -> Result<Result<Option<Source>>> {
        if self.options.checkpoints.is_none() {
            return Ok(Ok(None));
        }
        let (group, folder) = (self.elastic.internal.patient(), self.folder().clone());
        let ranks = world_ranks(&group);
        let own = group.run_on_worker(move || folder.newest()).await?;
        let mut newest = None;
        for (rank, found) in group.all_gather_value(&own).await?.into_iter().enumerate() {
            match found {
                Err(failure) => return Ok(Err(failure.on_rank(ranks[rank]))),
                Ok(step) if step > newest.map(|(step, _)| step) => newest = step.map(|step| (step, rank)),
                Ok(_) => {}
            }
        }
        let Some((step, reader)) = newest else { return Ok(Ok(None)) };

        let (folder, layout, recipe) = (self.folder().clone(), Arc::clone(&self.layout), self.recipe(holder));
        let is_sharded = self.options.sharded;
        let read = move || {
            let failure = |cause: String| FileError::new(&folder.path(step), cause);
            let file = Bytes::from(LargeVec::from(folder.read(step)?));
            let mut snapshot =
                format::decode_checkpoint(&file, step, &layout.specs, &recipe).map_err(failure)?;
            if snapshot.weights.is_empty() {
                return Err(failure("it has no weights".into()));
            }
            snapshot.optimizer = snapshot.optimizer.of_trained(&layout);
            if let Some((_, run)) = snapshot.optimizer.all_runs().find(|(_, run)| run.start != 0) {
                return Err(failure(format!("it has only a part of the optimiser's {:?}", run.name)));
            }
            if is_sharded {
                snapshot
                    .optimizer
                    .check_shardable(&layout.whole_pieces(), &layout.specs)
                    .map_err(|error| failure(error.to_string()))?;
            }
            Ok(snapshot)
        };
        let contents = if group.rank() == reader { Some(group.run_on_worker(read).await?) } else { None };
        let failure = contents.as_ref().and_then(|contents| contents.as_ref().err().cloned());
        Ok(match group.broadcast_value(Some(&failure), reader).await? {
            Some(failure) => Err(failure.on_rank(ranks[reader])),
            None => Ok(Some(Source::Checkpoint { reader, contents: contents.and_then(Result::ok) })),
        })
    }

    /// Sends the state. This changes neither the holder nor the synchroniser, so it can be tried again.
    pub(super) async fn hand_over(
        &mut self,
        source: Source,
        attendees: &[Attendee],
        holder: &mut impl Holder,
    ) -> Result<Handover> {
        let (me, ranks) = (self.group().rank(), world_ranks(self.group()));
        let (is_sharded, lacks_state) = (self.options.sharded, !self.standing.has_state());
        let (root, mut own, reader) = match source {
            Source::Checkpoint { reader, contents } => (reader, contents, Some(ranks[reader])),
            Source::Rank(root) if root == me => {
                let has_newcomers = attendees.iter().any(|rank| !rank.standing.has_state());
                (root, Some(self.read_own_state(holder, has_newcomers).await?), None)
            }
            Source::Rank(root) => (root, None, None),
        };

        let mut supply = OptimizerState::default();
        if let Some(Snapshot { optimizer, .. }) = own.as_mut().filter(|_| is_sharded) {
            (supply.runs, supply.scalars) = (take(&mut optimizer.runs), take(&mut optimizer.scalars));
        }
        let is_wanted = is_sharded || lacks_state;
        let mut snapshot = self.broadcast_snapshot(own, root, is_wanted).await?;
        if !lacks_state {
            snapshot.weights.clear();
        }

        let shard = Shard::new(&self.layout, &self.options, &ranks, me);
        if is_sharded {
            let is_teammate = |rank: &Attendee| rank.standing.has_state() && rank.team == attendees[me].team;
            if me != root && attendees.iter().position(is_teammate) == Some(me) {
                supply = self.read_optimizer(holder).await?;
            }
            let (layout, options, ranks) = (Arc::clone(&self.layout), self.options.clone(), ranks);
            let parcel_for = move |rank| supply.cut(&Shard::new(&layout, &options, &ranks, rank).pieces);
            snapshot.optimizer.merge(self.deliver(parcel_for).await?);
        }
        let file = reader.map(|reader| (self.folder().path(snapshot.step), reader));
        Ok(Handover { snapshot: is_wanted.then_some(snapshot), shard, file })
    }

    /// With `is_whole` unset, it has only the optimiser's state.
    pub(super) async fn read_own_state(
        &mut self,
        holder: &mut impl Holder,
        is_whole: bool,
    ) -> Result<Snapshot> {
        let optimizer = self.read_optimizer(holder).await?;
        let mut snapshot = Snapshot { step: self.steps, optimizer, ..Snapshot::default() };
        if is_whole {
            snapshot.weights = holder.read_weights(&self.layout.all(), &mut self.context()).await?;
            snapshot.exchange = self.read_shared_state().await?;
        }
        Ok(snapshot)
    }

    /// Puts what was sent into the model and the optimiser.
    pub(super) async fn take_over(
        &mut self,
        handover: Handover,
        holder: &mut impl Holder,
    ) -> Result<(), Stop> {
        let Handover { snapshot, shard, file } = handover;
        self.shard = shard;
        let Some(Snapshot { step, weights, mut optimizer, exchange }) = snapshot else { return Ok(()) };
        if self.options.sharded {
            let (layout, pieces) = (Arc::clone(&self.layout), self.shard.pieces.clone());
            optimizer = self.group().run_on_worker(move || optimizer.join(&pieces, &layout.specs)).await?;
        }
        let mut outcome = holder.write_optimizer(optimizer, &mut self.context()).await;
        if outcome.is_ok() && !weights.is_empty() {
            outcome = holder.write_weights(&self.layout.all(), weights, &mut self.context()).await;
        }
        if outcome.is_ok() {
            outcome = self.write_shared_state(&exchange).await;
        }
        self.steps = if outcome.is_ok() { step } else { self.steps };
        match (outcome, file) {
            (Ok(()), None) => {}
            (Ok(()), Some((path, _))) => {
                (self.agenda.attempted_step, self.agenda.written_step) = (step, step);
                self.resume_from_rank_files(&exchange, holder).await?;
                tracing::info!(path = %path.display(), step, "training resumes from a checkpoint");
            }
            (Err(error), None) => return Err(Stop::Alone(error)),
            // The other ranks have the same optimiser, and find the same fault.
            (Err(error), Some((path, rank))) => {
                return Err(Stop::Together(Error::Checkpoint { rank, path, cause: error.to_string() }));
            }
        }
        Ok(())
    }
}

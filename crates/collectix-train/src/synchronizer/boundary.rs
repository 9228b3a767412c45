//! What happens between two steps: newcomers are admitted, the state is handed over, and checkpoints are started.
//!
//! All ranks must make the same calls here, so each decision depends only on what they have agreed on: the group, the
//! step and the [`Agenda`]. When there is nothing to do, nothing is sent.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use super::{Phase, Synchronizer};
use crate::bucket::Bucket;
use crate::diloco::Outer;
use crate::error::refuse;
use crate::state::{Context, Holder};
use crate::{Error, Result, State};

/// What the ranks learnt of each other from the last step's counts. It is the same on all of them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Agenda {
    pub has_newcomers: bool,
    pub is_writing: bool,
    pub has_write_failed: bool,
    /// The step of the newest checkpoint, or of a later one whose failure has been reported.
    pub attempted_step: u64,
    /// The step of the newest checkpoint that is known to be on disk.
    pub written_step: u64,
    /// Tells this run's rank files from those that another run has left in the folder.
    pub run_id: u64,
}

impl Agenda {
    /// How many numbers a rank adds to a step's counts.
    pub const COUNTS: usize = 4;

    /// A meeting gives all ranks the agenda of one. The top bit keeps the length of its encoding the same in every run.
    pub fn new() -> Self {
        Self { run_id: RandomState::new().hash_one(()) | 1 << 63, ..Self::default() }
    }

    /// Takes the sums over the ranks of their [`agenda_counts`](Synchronizer::agenda_counts).
    pub fn update(&mut self, [waiting, writing, failed, written]: [u64; Self::COUNTS]) {
        (self.has_newcomers, self.is_writing, self.has_write_failed) = (waiting > 0, writing > 0, failed > 0);
        self.note_written(written);
    }

    /// Notes that the checkpoint of this step is on disk.
    pub fn note_written(&mut self, step: u64) {
        (self.attempted_step, self.written_step) =
            (self.attempted_step.max(step), self.written_step.max(step));
    }
}

/// Why the work between two steps has ended early.
pub(super) enum Stop {
    /// Every rank returns an error at this point, so they are still in step.
    Together(Error),
    /// The other ranks may be waiting for this one.
    Alone(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Alone(error.into())
    }
}

impl Synchronizer {
    /// Prepares a step, and returns its number: how many steps the job has completed. That is the position to give a
    /// [`Sampler`](crate::Sampler). With [`elastic`](crate::Options::elastic), [`checkpoints`](crate::Options::checkpoints)
    /// or [`diloco`](crate::Options::diloco), every rank calls this before every step.
    ///
    /// - The first call overwrites `state`: on a newcomer with that of the running ranks, and otherwise with the
    ///   newest checkpoint, if there is one.
    /// - A later call admits the newcomers that are waiting, and starts a checkpoint if one is due. The state is copied
    ///   before this returns, and written in the background. With neither to do, the call sends nothing.
    /// - Under DiLoCo, it also sends a fragment of the weights, or changes one, at the steps of the schedule.
    ///
    /// If a checkpoint could not be written, a later call gives every rank [`Error::Checkpoint`]. Training can go on
    /// after that error: call this again.
    #[doc = cancel_safety!(step)]
    pub async fn next_step(&mut self, mut state: State<'_>) -> Result<usize> {
        state.check("next_step", &self.layout.specs)?;
        self.next_step_of(&mut state).await
    }

    /// Writes a checkpoint now, and waits until it is on disk. All ranks call it, between steps. Call it when training
    /// ends, since a process that exits does not wait for a checkpoint in the background.
    #[doc = cancel_safety!(step)]
    pub async fn save(&mut self, mut state: State<'_>) -> Result<()> {
        state.check("save", &self.layout.specs)?;
        self.save_from(&mut state).await
    }

    pub(crate) async fn next_step_of(&mut self, holder: &mut impl Holder) -> Result<usize> {
        self.expect("next_step", &[Phase::Idle, Phase::Unstarted])?;
        self.is_averaged.fill(false);
        let guard = self.run();
        let outcome = self.prepare_step(holder).await;
        self.conclude(guard, outcome)?;
        Ok(self.steps as usize)
    }

    pub(crate) async fn save_from(&mut self, holder: &mut impl Holder) -> Result<()> {
        self.expect("save", &[Phase::Idle])?;
        if self.options.checkpoints.is_none() {
            refuse!("save: this needs `Options::checkpoints`, which names the folder");
        }
        self.is_averaged.fill(false);
        let guard = self.run();
        let outcome = self.write_checkpoint(holder).await;
        self.conclude(guard, outcome)
    }

    fn conclude(&mut self, guard: super::AbortGuard, outcome: Result<(), Stop>) -> Result<()> {
        let outcome = match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Together(error)) => Err(error),
            Err(Stop::Alone(error)) => return Err(error),
        };
        self.phase = guard.end(if self.standing.has_state() { Phase::Idle } else { Phase::Unstarted });
        outcome
    }

    async fn prepare_step(&mut self, holder: &mut impl Holder) -> Result<(), Stop> {
        if !self.standing.has_state() {
            self.meet(holder).await?;
        }
        self.mix_if_due(holder).await?;
        loop {
            if self.agenda.has_write_failed {
                self.await_checkpoint().await?;
            }
            let has_unattempted_steps =
                self.options.checkpoints.is_some() && self.agenda.attempted_step < self.steps;
            if self.is_too_small() && has_unattempted_steps {
                // The job ends here if nobody comes.
                self.write_checkpoint(holder).await?;
            } else if self.is_checkpoint_due() {
                self.start_checkpoint(holder).await?;
            }

            let has_room = self.options.elastic.is_some_and(|(_, most)| self.group().size() < most);
            if self.is_too_small() || (self.agenda.has_newcomers && has_room) {
                self.complete_exchange().await?;
                self.agenda.has_newcomers = false;
                self.adopt_lost_pieces();
                self.elastic.grow(&self.options).await?;
            } else if !self.lacks_second_copy() {
                return Ok(self.send_if_due(holder).await?);
            }
            self.meet(holder).await?;
        }
    }

    fn is_too_small(&self) -> bool {
        self.options.elastic.is_some_and(|(least, _)| self.group().size() < least)
    }

    /// Whether a rank has been lost since the optimiser's state was last given two holders.
    pub(super) fn lacks_second_copy(&self) -> bool {
        self.options.second_copy
            && (self.shard.has_lost_members() || self.shard.member_count() != self.group().size())
    }

    /// What this rank adds to a step's counts. Only the first rank writes checkpoints, so the last sum is its own number.
    pub(super) fn agenda_counts(&mut self) -> [u64; Agenda::COUNTS] {
        let waiting = self.elastic.newcomers_waiting() as u64;
        let is_writing = self.writer.is_busy();
        [waiting, is_writing.into(), self.writer.failure.is_some().into(), self.writer.written.unwrap_or(0)]
    }

    pub(super) fn context(&mut self) -> Context<'_> {
        self.split().2
    }

    /// Lends the state of the exchange beside a context.
    pub(super) fn split(&mut self) -> (Option<&mut Outer>, &mut [Bucket], Context<'_>) {
        let context = Context {
            group: &self.elastic.internal,
            specs: &self.layout.specs,
            pieces: &self.shard.pieces,
            is_sharded: self.options.sharded,
            pacer: &mut self.pacer,
        };
        (self.outer.as_mut(), &mut self.buckets, context)
    }
}

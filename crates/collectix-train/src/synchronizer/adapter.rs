//! What the adapters need beyond the public calls. Their frameworks give all gradients at once.

use collectix::Work;

use super::{Phase, Synchronizer};
use crate::error::refuse;
use crate::parameter::Spec;
use crate::{Piece, Result, Step};

/// An adapter's call that takes gradients.
#[derive(Clone, Copy)]
pub(crate) enum Intake {
    Accumulate,
    Average,
    StepSharded,
}

impl Synchronizer {
    /// Bytes, so that weights of any type arrive exactly.
    pub(crate) fn broadcast(&self, bytes: Vec<u8>) -> Work<Vec<u8>> {
        self.crew.private.broadcast(bytes, 0)
    }

    pub(crate) fn specs(&self) -> &[Spec] {
        &self.layout.specs
    }

    /// Oldest first.
    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.shard.pieces
    }

    /// Makes a whole pass. `push` is called for every parameter, and pushes its gradient if it has one.
    pub(crate) fn take_in(
        &mut self,
        intake: Intake,
        samples: usize,
        mut push: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        match (intake, self.options.sharded) {
            (Intake::Accumulate, _) => self.open("accumulate", samples, Phase::Accumulating)?,
            (Intake::Average, false) => self.open("average", samples, Phase::Sending)?,
            (Intake::StepSharded, true) => self.open("step_sharded", samples, Phase::Sending)?,
            (Intake::Average, true) => refuse!("average: the replica is sharded, so call `step_sharded`"),
            (Intake::StepSharded, false) => refuse!("step_sharded: this needs `Options::sharded(true)`"),
        }
        let outcome = (0..self.layout.specs.len()).rev().try_for_each(|parameter| {
            push(self, parameter)?;
            let is_awaited = self.layout.specs[parameter].is_trained && !self.pass.is_in[parameter];
            if is_awaited { self.skip(parameter) } else { Ok(()) }
        });
        self.or_give_up(outcome)
    }

    /// An error half way through a step cannot be mended, so the other ranks are told.
    pub(crate) fn or_give_up<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| drop(self.run()))
    }

    /// Ends a sharded step with no update if it has no gradient fit for one, and returns whether it did.
    pub(crate) fn forgo_update(&mut self, step: Step) -> bool {
        let is_unfit = step.samples() == 0 || step.norm().is_some_and(|norm| !norm.is_finite());
        if is_unfit {
            self.phase = Phase::Idle;
        }
        is_unfit
    }
}

//! What the adapters need beyond the public calls. Their frameworks give many gradients at once.
//!
//! A framework converts only whole tensors, so the loops here yield between tensors rather than between slices.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::gather::PieceSource;
use super::{Phase, Synchronizer};
use crate::error::refuse;
use crate::large_vec::LargeVec;
use crate::pace::{CALL_COST, Pacer};
use crate::parameter::Spec;
use crate::{Piece, Result, Step};

/// Which of an adapter's calls is handing in gradients.
#[derive(Clone, Copy)]
pub(crate) enum PassKind {
    Accumulate,
    Average,
    StepSharded,
}

/// A function that reads a whole piece at once.
pub(crate) struct ReadPiece<F>(pub F);

impl<F: FnMut(&Piece, &mut [f32]) -> Result<()>> PieceSource for ReadPiece<F> {
    async fn read(&mut self, piece: &Piece, target: &mut [f32], pacer: &mut Pacer) -> Result<()> {
        self.0(piece, target)?;
        pacer.spend(CALL_COST + target.len()).await;
        Ok(())
    }
}

impl Synchronizer {
    /// Broadcasts rank 0's tensor as bytes, so that weights of any type arrive exactly.
    /// A drop aborts the group, or a second attempt would pair its first tensor with the others' next.
    pub(crate) async fn broadcast(&mut self, bytes: Vec<u8>) -> Result<LargeVec<u8>> {
        if self.is_elastic() && self.phase == Phase::Unstarted {
            refuse!("broadcast: with `elastic`, training starts with `next_step`");
        }
        let (phase, guard) = (self.phase, self.run());
        let first = self.elastic.internal.broadcast(bytes.into(), 0).await?;
        self.phase = guard.end(phase);
        Ok(first)
    }

    /// Must follow the last tensor's [`broadcast`](Self::broadcast).
    pub(crate) async fn end_broadcast(&mut self) -> Result<()> {
        let (phase, guard) = (self.phase, self.run());
        self.elastic.await_all().await?;
        self.phase = guard.end(phase);
        Ok(())
    }

    #[cfg(feature = "candle")]
    pub(crate) fn is_sharded(&self) -> bool {
        self.options.sharded
    }

    pub(crate) fn specs(&self) -> &[Spec] {
        &self.layout.specs
    }

    /// This rank's pieces, oldest first.
    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.shard.pieces
    }

    /// Makes a whole pass. `push` is called for every parameter, and pushes its gradient if it has one.
    pub(crate) async fn push_all(
        &mut self,
        kind: PassKind,
        samples: usize,
        mut push: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        match (kind, self.options.sharded) {
            (PassKind::Accumulate, _) => self.open("accumulate", samples, Phase::Accumulating)?,
            (PassKind::Average, false) => self.open_last("average", samples)?,
            (PassKind::StepSharded, true) => self.open_last("step_sharded", samples)?,
            (PassKind::Average, true) => refuse!("average: the replica is sharded, so call `step_sharded`"),
            (PassKind::StepSharded, false) => refuse!("step_sharded: this needs `Options::sharded(true)`"),
        }
        for parameter in (0..self.layout.specs.len()).rev() {
            let outcome = push(self, parameter).and_then(|()| {
                let is_missing = self.layout.specs[parameter].is_trained && !self.pass.is_done[parameter];
                if is_missing { self.skip(parameter) } else { Ok(()) }
            });
            self.after_tensor(outcome, self.layout.specs[parameter].len()).await?;
        }
        Ok(())
    }

    /// Opens the step's last pass, unless [`overlap`](Self::overlap) has.
    fn open_last(&mut self, call: &str, samples: usize) -> Result<()> {
        match (self.phase, self.pass.samples) {
            (Phase::Sending, opened) if opened == samples => Ok(()),
            (Phase::Sending, opened) => {
                refuse!("{call}: this is given {samples} samples, and `backward` was given {opened}")
            }
            _ => self.open(call, samples, Phase::Sending),
        }
    }

    /// Opens the step's last pass, and runs a `backward` that pushes its gradients as they come. Some may have left when
    /// that fails or panics, so either aborts the group.
    pub(crate) fn overlap<T>(
        &mut self,
        samples: usize,
        backward: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.phase == Phase::Sending {
            refuse!("backward: a step has only one such pass; use `accumulate` for those before it");
        }
        self.open("backward", samples, Phase::Sending)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| backward(self)));
        if !matches!(outcome, Ok(Ok(_))) {
            drop(self.run());
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Calls `visit` on each of the [`gradients`](Self::gradients).
    pub(crate) async fn for_each_gradient(
        &mut self,
        mut visit: impl FnMut(&Piece, &[f32]) -> Result<()>,
    ) -> Result<()> {
        for piece in self.shard.pieces.clone() {
            let outcome = self.gradient(&piece).map_or(Ok(()), |gradient| visit(&piece, gradient));
            self.after_tensor(outcome, piece.range().len()).await?;
        }
        Ok(())
    }

    /// After a gather, calls `visit` on the weights of each trained parameter.
    pub(crate) async fn for_each_gathered(
        &mut self,
        mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let slots = Vec::from_iter(self.layout.slots().map(|(parameter, slot)| (parameter, slot.clone())));
        for (parameter, slot) in slots {
            let outcome = visit(parameter, &self.buckets[slot.bucket].values[slot.range.clone()]);
            self.after_tensor(outcome, slot.range.len()).await?;
        }
        Ok(())
    }

    /// Takes the outcome of some work on `elements` elements, and yields if it is time to. A failure or a drop half
    /// way through a step cannot be mended, so either aborts the group.
    pub(crate) async fn after_tensor<T>(&mut self, outcome: Result<T>, elements: usize) -> Result<T> {
        let (phase, guard) = (self.phase, self.run());
        let value = outcome?;
        self.pacer.spend(CALL_COST + elements).await;
        self.phase = guard.end(phase);
        Ok(value)
    }

    /// Ends a sharded step with no update if its gradient is empty or not finite, and returns whether it did.
    pub(crate) fn skip_unusable_update(&mut self, step: Step) -> bool {
        let is_unusable = step.samples() == 0 || step.norm().is_some_and(|norm| !norm.is_finite());
        if is_unusable {
            self.phase = Phase::Idle;
        }
        is_unusable
    }
}

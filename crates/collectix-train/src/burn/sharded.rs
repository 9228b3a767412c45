//! The sharded step. The optimiser is shown a copy of the model whose parameters are cut down to this rank's
//! pieces. They keep their ids and paths, so its parameter groups still apply.

use std::collections::HashMap;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::TensorData;

use super::{ParamEntry, Replica, as_f32, list_params, replace};
use crate::error::refuse;
use crate::pace::SLICE;
use crate::parameter::Spec;
use crate::synchronizer::{PassKind, ReadPiece};
use crate::{Piece, Result, Step, Values};

impl Replica {
    /// Ends a [sharded](crate::Options::sharded) step: averages the gradients, updates this rank's share of
    /// the weights, and gathers the others'. If the [norm](Step::norm) is not finite, nothing is updated.
    ///
    /// `optimizer` gets state for only that share. It must treat each element on its own, as SGD and Adam do
    /// and Muon and LAMB do not. It is only borrowed, so its whole update runs on the polling thread.
    #[doc = cancel_safety!(step)]
    pub async fn step_sharded<M: Module>(
        &mut self,
        optimizer: &mut ModuleOptimizer,
        learning_rate: impl Into<ModuleLearningRate>,
        model: &mut M,
        grads: &GradientsParams,
        samples: usize,
    ) -> Result<Step> {
        if optimizer.has_gradient_clipping() {
            refuse!(
                "step_sharded: the optimiser would clip each piece apart, so use `Options::clip_norm` instead"
            );
        }
        let entries = self.list_unchanged(model)?;
        self.push_all(PassKind::StepSharded, &entries, grads, samples).await?;
        let step = self.sync.finish().await?;
        if self.sync.skip_unusable_update(step) {
            return Ok(step);
        }
        let outcome = self.update(optimizer, &learning_rate.into(), model, &entries);
        let updated = self.sync.after_tensor(outcome, SLICE).await?;

        let read = |piece: &Piece, target: &mut [f32]| match updated.get(piece) {
            Some(weights) => target.copy_from_f32(as_f32(weights)?),
            None => target.copy_from_f32(as_f32(&entries[piece.parameter()].tensor.cut(piece.range())?)?),
        };
        self.sync.gather_from(&mut ReadPiece(read)).await?;
        let mut gathered = HashMap::new();
        let keep = |parameter: usize, weights: &[f32]| {
            let ParamEntry { id, spec, .. } = &entries[parameter];
            gathered.insert(*id, TensorData::new(weights.to_vec(), spec.shape.clone()));
            Ok(())
        };
        self.sync.for_each_gathered(keep).await?;
        *model = replace(model, gathered);
        Ok(step)
    }

    /// Returns the new weights of each piece that has a gradient.
    fn update<M: Module>(
        &mut self,
        optimizer: &mut ModuleOptimizer,
        learning_rate: &ModuleLearningRate,
        model: &M,
        entries: &[ParamEntry],
    ) -> Result<HashMap<Piece, TensorData>> {
        let mut updated = HashMap::new();
        for (generation, pieces) in generations(self.sync.gradients()).iter().enumerate() {
            let (mut weights, mut grads) = (HashMap::new(), GradientsParams::new());
            for &(piece, gradient) in pieces {
                let ParamEntry { id, spec, tensor } = &entries[piece.parameter()];
                let shape = piece_shape(spec, piece);
                let own = as_f32(&tensor.cut(piece.range())?)?.to_vec();
                weights.insert(*id, TensorData::new(own, shape.clone()));
                tensor.set_gradient(&mut grads, *id, TensorData::new(gradient.to_vec(), shape));
            }

            if self.extra_optimizers.len() < generation {
                self.extra_optimizers.push(optimizer.clone().load_record(OptimizerRecord::default()));
            }
            let optimizer =
                generation.checked_sub(1).map_or(&mut *optimizer, |index| &mut self.extra_optimizers[index]);
            let stepped = list_params(&optimizer.step(learning_rate.clone(), replace(model, weights), grads));
            for &(piece, _) in pieces {
                updated.insert(piece.clone(), stepped[piece.parameter()].tensor.data()?.convert::<f32>());
            }
        }
        Ok(updated)
    }
}

/// The shape in which the optimiser sees a piece. A parameter's type fixes its number of dimensions.
pub(super) fn piece_shape(spec: &Spec, piece: &Piece) -> Vec<usize> {
    let mut shape = vec![1; spec.shape.len() - 1];
    shape.push(piece.range().len());
    shape
}

/// Sorts pieces by how many older ones their parameter has, since an optimiser has one state for each
/// parameter. Until a rank is lost there is one generation.
pub(super) fn generations<'a, T>(
    oldest_first: impl Iterator<Item = (&'a Piece, T)>,
) -> Vec<Vec<(&'a Piece, T)>> {
    let (mut generations, mut counts) = (Vec::<Vec<_>>::new(), HashMap::new());
    for (piece, value) in oldest_first {
        let older = *counts.entry(piece.parameter()).and_modify(|older| *older += 1).or_insert(0);
        generations.resize_with(generations.len().max(older + 1), Vec::new);
        generations[older].push((piece, value));
    }
    generations
}

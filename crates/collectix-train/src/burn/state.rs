//! The state of a burn model and its optimiser, for checkpoints and newcomers.
//!
//! Models and optimisers are cheap to clone, so the copies are made on the worker.

use std::collections::HashMap;
use std::iter::{once, zip};
use std::mem::take;

use burn::module::Module;
use burn::optim::{ModuleOptimizer, SgdConfig};
use burn::tensor::TensorData;

use super::record::{self, Placement};
use super::sharded::generations;
use super::{ParamEntry, Replica, list_params, replace};
use crate::state::{Array, Context, Holder, OptimizerState, stored_dtype};
use crate::{Error, Piece, Result};

impl Replica {
    /// Prepares a step and returns its number, as [`Synchronizer::next_step`](crate::Synchronizer::next_step) does.
    /// The optimiser's settings and the learning rate are not part of the state: the program sets them.
    #[doc = cancel_safety!(step)]
    pub async fn next_step<M: Module>(
        &mut self,
        model: &mut M,
        optimizer: &mut ModuleOptimizer,
    ) -> Result<usize> {
        let entries = self.list_unchanged(model)?;
        self.sync
            .next_step_of(&mut Lent { model, entries, optimizer, extra: &mut self.extra_optimizers })
            .await
    }

    /// Writes a checkpoint now, as [`Synchronizer::save`](crate::Synchronizer::save) does.
    #[doc = cancel_safety!(step)]
    pub async fn save<M: Module>(&mut self, model: &M, optimizer: &ModuleOptimizer) -> Result<()> {
        let (model, optimizer, entries) =
            (&mut model.clone(), &mut optimizer.clone(), self.list_unchanged(model)?);
        self.sync.save_from(&mut Lent { model, entries, optimizer, extra: &mut self.extra_optimizers }).await
    }

    /// Ends DiLoCo with the same weights on all ranks, as [`Synchronizer::average_weights`](crate::Synchronizer::average_weights) does.
    #[doc = cancel_safety!(step)]
    pub async fn average_weights<M: Module>(&mut self, model: &mut M) -> Result<()> {
        // Only the weights are touched, so any optimiser will do.
        let (entries, optimizer) = (self.list_unchanged(model)?, &mut SgdConfig::new().init());
        self.sync.average_weights_of(&mut Lent { model, entries, optimizer, extra: &mut Vec::new() }).await
    }
}

struct Lent<'a, M> {
    model: &'a mut M,
    entries: Vec<ParamEntry>,
    optimizer: &'a mut ModuleOptimizer,
    extra: &'a mut Vec<ModuleOptimizer>,
}

impl<M> Lent<'_, M> {
    fn place<'a>(&self, pieces: impl IntoIterator<Item = &'a Piece>, is_sharded: bool) -> Vec<Placement> {
        let place = |piece: &Piece| {
            let ParamEntry { id, spec, .. } = &self.entries[piece.parameter()];
            let shape = is_sharded.then(|| super::sharded::piece_shape(spec, piece));
            Placement { id: id.val(), path: spec.name.clone(), piece: piece.clone(), shape }
        };
        pieces.into_iter().map(place).collect()
    }
}

impl<M: Module> Holder for Lent<'_, M> {
    /// burn does not say what an optimiser keeps. Loading finds out whether the state fits.
    fn contents(&self) -> Vec<String> {
        vec!["burn".into()]
    }

    async fn read_weights(&mut self, parameters: &[usize], context: &mut Context<'_>) -> Result<Vec<Array>> {
        let mut all = Vec::from_iter(list_params(self.model).into_iter().map(Some));
        let entries = Vec::from_iter(parameters.iter().filter_map(|&parameter| all[parameter].take()));
        let copy = |entry: ParamEntry| {
            let (bytes, shape, dtype) = entry.tensor.data()?.into_parts();
            Ok(Array::new(stored_dtype(dtype.name())?, shape.to_vec(), bytes.to_vec()))
        };
        context.group.run_on_worker(move || entries.into_iter().map(copy).collect()).await?
    }

    async fn write_weights(
        &mut self,
        parameters: &[usize],
        arrays: Vec<Array>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let entries = parameters.iter().map(|&parameter| &self.entries[parameter]);
        let targets = Vec::from_iter(entries.map(|entry| (entry.id, entry.tensor.element_type())));
        let convert = move || {
            let data = zip(targets, arrays).map(|((id, dtype), Array { shape, bytes, .. })| {
                Ok((id, TensorData::try_from_bytes_vec(bytes.to_vec(), shape, dtype).map_err(Error::tensor)?))
            });
            data.collect::<Result<HashMap<_, _>>>()
        };
        let weights = context.group.run_on_worker(convert).await??;
        *self.model = replace(self.model, weights);
        Ok(())
    }

    async fn read_optimizer(&mut self, context: &mut Context<'_>) -> Result<OptimizerState> {
        let generations = generations(context.pieces.iter().map(|piece| (piece, ())));
        let places =
            generations.iter().map(|pieces| self.place(pieces.iter().map(|&(piece, ())| piece), false));
        let optimizers = Vec::from_iter(zip(once(&*self.optimizer).chain(&*self.extra).cloned(), places));
        let read = move || {
            let mut state = OptimizerState::default();
            optimizers
                .iter()
                .try_for_each(|(optimizer, places)| record::read(optimizer, places, &mut state))?;
            Ok(state)
        };
        context.group.run_on_worker(read).await?
    }

    async fn write_optimizer(&mut self, state: OptimizerState, context: &mut Context<'_>) -> Result<()> {
        let (optimizer, places) = (self.optimizer.clone(), self.place(context.pieces, context.is_sharded));
        let loaded = context.group.run_on_worker(move || record::load(optimizer, &places, &state)).await??;
        collectix::dispose((std::mem::replace(self.optimizer, loaded), take(self.extra)));
        Ok(())
    }
}

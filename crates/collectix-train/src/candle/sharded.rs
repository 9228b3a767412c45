//! The sharded step. Each piece gets a variable of its own, and candle's optimiser sees only those.

use std::collections::HashMap;
use std::fmt;

use candle_core::Var;
use candle_core::backprop::GradStore;
use candle_nn::Optimizer;

use super::{Replica, tensor};
use crate::error::refuse;
use crate::pace::SLICE;
use crate::synchronizer::{PassKind, ReadPiece};
use crate::{Piece, Result, Step, Values};

/// An optimiser that has state for only this rank's share of the weights, for [`Replica::step_sharded`].
///
/// `O` must treat each element on its own, as `SGD` and `AdamW` do.
pub struct ShardedOptimizer<O: Optimizer> {
    config: O::Config,
    learning_rate: Option<f64>,
    /// An optimiser cannot be given more variables later, so the pieces taken over from a lost rank get a new one.
    pub(super) optimizers: Vec<O>,
    pub(super) vars: HashMap<Piece, Var>,
}

impl<O: Optimizer<Config: Clone>> ShardedOptimizer<O> {
    /// `config` is what `O::new` takes. The state is made in the first step.
    pub fn new(config: O::Config) -> Self {
        Self { config, learning_rate: None, optimizers: Vec::new(), vars: HashMap::new() }
    }

    /// Changes the learning rate from the next step on.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = Some(learning_rate);
    }

    /// Makes variables and an optimiser for those of `pieces` that have none.
    pub(super) fn add_pieces(&mut self, pieces: &[Piece], vars: &[Var]) -> Result<()> {
        let mut added = Vec::new();
        for piece in pieces {
            if !self.vars.contains_key(piece) {
                let whole = &vars[piece.parameter()];
                let var = Var::zeros(piece.range().len(), whole.dtype(), whole.device())?;
                self.vars.insert(piece.clone(), var.clone());
                added.push(var);
            }
        }
        if self.vars.len() != pieces.len() {
            refuse!("step_sharded: the optimiser has the state of another replica");
        }
        // A rank with no pieces has an optimiser too, which counts the updates.
        if !added.is_empty() || self.optimizers.is_empty() {
            self.optimizers.push(O::new(added, self.config.clone())?);
        }
        Ok(())
    }

    /// Leaves the updated weights in `self.vars`.
    fn update(&mut self, Replica { sync, vars, .. }: &Replica) -> Result<()> {
        self.add_pieces(sync.pieces(), vars)?;
        // This is done in every step, since the program may have changed the model.
        for piece in sync.pieces() {
            self.vars[piece].set(&tensor::cut(&vars[piece.parameter()], piece)?)?;
        }

        let mut grads = GradStore::default();
        for (piece, gradient) in sync.gradients() {
            grads.insert(&self.vars[piece], tensor::like(&self.vars[piece], gradient)?);
        }
        for optimizer in &mut self.optimizers {
            if let Some(learning_rate) = self.learning_rate {
                optimizer.set_learning_rate(learning_rate);
            }
            optimizer.step(&grads)?;
        }
        Ok(())
    }
}

impl<O: Optimizer> fmt::Debug for ShardedOptimizer<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights: usize = self.vars.keys().map(|piece| piece.range().len()).sum();
        f.debug_struct("ShardedOptimizer").field("weights", &weights).finish_non_exhaustive()
    }
}

impl Replica {
    /// Ends a [sharded](crate::Options::sharded) step: averages the gradients, updates this rank's share of
    /// the weights, and gathers the others'. If the [norm](Step::norm) is not finite, nothing is updated.
    ///
    /// The optimiser is only borrowed, so its whole update runs on the polling thread.
    #[doc = cancel_safety!(step)]
    pub async fn step_sharded<O: Optimizer<Config: Clone>>(
        &mut self,
        optimizer: &mut ShardedOptimizer<O>,
        grads: &GradStore,
        samples: usize,
    ) -> Result<Step> {
        self.push_all(PassKind::StepSharded, grads, samples).await?;
        let step = self.sync.finish().await?;
        if self.sync.skip_unusable_update(step) {
            return Ok(step);
        }
        let outcome = optimizer.update(self);
        self.sync.after_tensor(outcome, SLICE).await?;

        let (updated, vars) = (&optimizer.vars, &self.vars);
        let read = |piece: &Piece, target: &mut [f32]| {
            let weights = match updated.get(piece) {
                Some(var) => var.as_detached_tensor(),
                None => tensor::cut(&vars[piece.parameter()], piece)?,
            };
            tensor::read(&weights, |weights| target.copy_from_f32(weights))
        };
        self.sync.gather_from(&mut ReadPiece(read)).await?;
        let set = |parameter: usize, weights: &[f32]| {
            Ok(vars[parameter].set(&tensor::like(&vars[parameter], weights)?)?)
        };
        self.sync.for_each_gathered(set).await?;
        Ok(step)
    }
}

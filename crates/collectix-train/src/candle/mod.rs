//! The adapter for [candle](https://docs.rs/candle-core).
//!
//! [`ColumnParallelLinear`] and [`RowParallelLinear`] divide a model's weights among the ranks. [`Replica`] divides
//! the batch instead, and keeps a whole model on each rank:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//! use collectix_train::Options;
//! use collectix_train::candle::Replica;
//!
//! # collectix_train::block_on(async {
//! let vars = VarMap::new();
//! let model = candle_nn::linear(2, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//! let mut optimizer = SGD::new(vars.all_vars(), 0.1)?;
//!
//! let group = collectix::init().await?;
//! let mut replica = Replica::new(&group, &vars, Options::new()).await?;
//!
//! for _ in 0..10 {
//!     let inputs = Tensor::randn(0_f32, 1.0, (8, 2), &Device::Cpu)?;
//!     let mut grads = model.forward(&inputs)?.sqr()?.mean_all()?.backward()?;
//!     replica.average(&mut grads, 8).await?;
//!     optimizer.step(&grads)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
//! ```

mod adamw;
mod exchange;
mod linear;
mod overlap;
mod sharded;
mod split;
mod state;
mod tensor;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use collectix::Group;

pub use self::adamw::AdamW;
pub use self::linear::{ColumnParallelLinear, RowParallelLinear};
pub use self::overlap::Marks;
pub use self::sharded::ShardedOptimizer;
pub use self::split::Split;
pub use self::state::Resumable;
use crate::error::refuse;
use crate::pace::run_unpaced;
use crate::parameter::Spec;
use crate::synchronizer::PassKind;
use crate::{Error, Options, Piece, Result, Step, Synchronizer};

/// This rank's copy of a candle model, kept the same as every other rank's.
///
/// Wherever a call takes `samples`, that is how many this rank's loss is the mean of. A rank that has no
/// batch passes zero and `GradStore::default()`, and applies the update like the others.
///
/// candle converts only whole tensors, and these calls only borrow them. So the futures copy one tensor at a time on
/// the polling thread, and yield between tensors.
pub struct Replica {
    sync: Synchronizer,
    map: VarMap,
    /// The variables in the order of their names, because the map's order differs between processes.
    vars: Vec<Var>,
}

impl Replica {
    /// Checks that all ranks have the same variables and options, and overwrites all variables with rank 0's.
    /// Build the model first, since that fills `map`. With [`elastic`](Options::elastic), the first
    /// [`next_step`](Self::next_step) does both instead.
    #[doc = cancel_safety!(start)]
    pub async fn new(group: &Group, map: &VarMap, options: Options) -> Result<Self> {
        let named = BTreeMap::from_iter(map.data().lock().unwrap_or_else(PoisonError::into_inner).clone());
        let mut seen = HashSet::new();
        let specs = named.iter().map(|(name, var)| Spec {
            name: name.clone(),
            shape: var.dims().to_vec(),
            dtype: var.dtype().as_str().into(),
            // A variable with two names has one gradient.
            is_trained: var.dtype().is_float() && seen.insert(var.id()),
        });
        let specs = specs.collect();
        let sync = Synchronizer::without_broadcast(group, specs, options, None).await?;
        let mut replica = Self { sync, map: map.clone(), vars: named.into_values().collect() };
        if !replica.sync.is_elastic() {
            replica.broadcast().await?;
        }
        Ok(replica)
    }

    /// Overwrites all variables with rank 0's, between steps. Running statistics differ between ranks until then.
    #[doc = cancel_safety!(step)]
    pub async fn broadcast(&mut self) -> Result<()> {
        for var in &self.vars {
            let mut own = Vec::new();
            var.write_bytes(&mut own)?;
            let first = self.sync.broadcast(own).await?;
            var.set(&Tensor::from_raw_buffer(&first, var.dtype(), var.dims(), var.device())?)?;
            self.sync.after_tensor(Ok(()), var.elem_count()).await?;
        }
        self.sync.end_broadcast().await
    }

    /// Adds gradients to the step without sending anything. Ranks may differ in how often they call it.
    pub fn accumulate(&mut self, grads: &GradStore, samples: usize) -> Result<()> {
        run_unpaced(self.push_all(PassKind::Accumulate, grads, samples))
    }

    /// Ends a step: replaces the variables' gradients with the mean over the samples of all ranks, the
    /// [accumulated](Self::accumulate) ones included. A variable that no rank has used gets none.
    #[doc = cancel_safety!(step)]
    pub async fn average(&mut self, grads: &mut GradStore, samples: usize) -> Result<Step> {
        self.push_all(PassKind::Average, grads, samples).await?;
        let step = self.sync.finish().await?;
        for var in &self.vars {
            let freed = grads.remove(var).map_or(0, |gradient| gradient.elem_count());
            self.sync.after_tensor(Ok(()), freed).await?;
        }
        let insert = |piece: &Piece, gradient: &[f32]| {
            let var = &self.vars[piece.parameter()];
            grads.insert(var, tensor::like(var, gradient)?);
            Ok(())
        };
        self.sync.for_each_gradient(insert).await?;
        Ok(step)
    }

    /// Averages metrics, as [`Synchronizer::mean`] does.
    #[doc = cancel_safety!(step)]
    pub async fn mean<const N: usize>(&mut self, metrics: [f64; N], samples: usize) -> Result<[f64; N]> {
        self.sync.mean(metrics, samples).await
    }

    /// The ranks that are training, as [`Synchronizer::group`] has them.
    pub fn group(&self) -> &Group {
        self.sync.group()
    }

    /// A variable that came later would be trained apart on each rank.
    fn check_unchanged(&self) -> Result<()> {
        let (now, then) = (self.map.all_vars().len(), self.vars.len());
        if now != then {
            refuse!("the `VarMap` has {now} variables, and had {then} when the replica was made");
        }
        Ok(())
    }

    async fn push_all(&mut self, kind: PassKind, grads: &GradStore, samples: usize) -> Result<()> {
        self.check_unchanged()?;
        self.sync
            .push_all(kind, samples, |sync, parameter| {
                match grads.get(&self.vars[parameter]).filter(|_| sync.specs()[parameter].is_trained) {
                    Some(gradient) => tensor::read(gradient, |gradient| sync.push(parameter, gradient)),
                    None => Ok(()),
                }
            })
            .await
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.sync).finish()
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::tensor(error)
    }
}

/// So that `?` works in a function that returns candle's `Result`.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

//! The adapter for [burn](https://docs.rs/burn).
//!
//! ```no_run
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::tensor::{Device, Distribution, Tensor};
//! use collectix_train::Options;
//! use collectix_train::burn::Replica;
//!
//! # collectix_train::block_on(async {
//! let device = Device::default().autodiff();
//! let mut model = LinearConfig::new(2, 1).init(&device);
//! let mut optimizer = SgdConfig::new().init();
//!
//! let group = collectix::init().await?;
//! let mut replica = Replica::new(&group, &mut model, Options::new()).await?;
//!
//! for _ in 0..10 {
//!     let inputs = Tensor::<2>::random([8, 2], Distribution::Default, &device);
//!     let loss = model.forward(inputs).square().mean();
//!     let mut grads = GradientsParams::from_grads(loss.backward(), &model);
//!     replica.average(&model, &mut grads, 8).await?;
//!     model = optimizer.step(0.1, model, grads);
//! }
//! # Ok::<(), collectix_train::Error>(()) }).unwrap();
//! ```

mod overlap;
mod params;
mod record;
mod replace;
mod sharded;
mod state;

use std::collections::HashMap;
use std::fmt;
use std::iter::zip;
use std::ops::Deref;

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::TensorData;
use collectix::Group;

pub use self::overlap::Marks;
use self::params::{ParamEntry, list_params};
use self::replace::replace;
use crate::error::refuse;
use crate::pace::run_unpaced;
use crate::synchronizer::PassKind;
use crate::{Error, Options, Piece, Result, Step, Synchronizer};

/// Keeps this rank's copy of a burn model the same as every other rank's.
///
/// Wherever a call takes `samples`, that is how many this rank's loss is the mean of. A rank that has no
/// batch passes zero and `GradientsParams::new()`, and applies the update like the others.
///
/// burn converts only whole tensors, and these calls only borrow them. So the futures copy one tensor at a time on
/// the polling thread, and yield between tensors.
pub struct Replica {
    sync: Synchronizer,
    /// The optimisers of the pieces that have come from lost ranks.
    extra_optimizers: Vec<ModuleOptimizer>,
}

impl Replica {
    /// Checks that all ranks have the same parameters and options, and overwrites all parameters and running
    /// states with rank 0's. A parameter that needs no gradient now can never be trained by this replica.
    /// With [`elastic`](Options::elastic), the first [`next_step`](Self::next_step) checks and overwrites instead.
    #[doc = cancel_safety!(start)]
    pub async fn new<M: Module>(group: &Group, model: &mut M, options: Options) -> Result<Self> {
        let specs = list_params(model).into_iter().map(|entry| entry.spec).collect();
        let sync = Synchronizer::without_broadcast(group, specs, options, None).await?;
        let mut replica = Self { sync, extra_optimizers: Vec::new() };
        if !replica.sync.is_elastic() {
            replica.broadcast(model).await?;
        }
        Ok(replica)
    }

    /// Overwrites all parameters and running states with rank 0's, between steps. The states differ between
    /// ranks until then.
    #[doc = cancel_safety!(step)]
    pub async fn broadcast<M: Module>(&mut self, model: &mut M) -> Result<()> {
        let mut weights = HashMap::new();
        for entry in list_params(model) {
            let (own, shape, dtype) = entry.tensor.data()?.into_parts();
            let first = self.sync.broadcast(own.to_vec()).await?;
            let data = TensorData::try_from_bytes_vec(first.to_vec(), shape, dtype).map_err(Error::tensor)?;
            weights.insert(entry.id, data);
            self.sync.after_tensor(Ok(()), entry.spec.len()).await?;
        }
        *model = replace(model, weights);
        self.sync.end_broadcast().await
    }

    /// Adds gradients to the step without sending anything. Ranks may differ in how often they call it.
    pub fn accumulate(&mut self, model: &impl Module, grads: &GradientsParams, samples: usize) -> Result<()> {
        let entries = self.list_unchanged(model)?;
        run_unpaced(self.push_all(PassKind::Accumulate, &entries, grads, samples))
    }

    /// Ends a step: replaces the model's gradients with the mean over the samples of all ranks, the
    /// [accumulated](Self::accumulate) ones included. A parameter that no rank has used gets none.
    #[doc = cancel_safety!(step)]
    pub async fn average(
        &mut self,
        model: &impl Module,
        grads: &mut GradientsParams,
        samples: usize,
    ) -> Result<Step> {
        let entries = self.list_unchanged(model)?;
        self.push_all(PassKind::Average, &entries, &mut *grads, samples).await?;
        let step = self.sync.finish().await?;
        for entry in &entries {
            entry.tensor.remove_gradient(grads, entry.id);
            self.sync.after_tensor(Ok(()), entry.spec.len()).await?;
        }
        let insert = |piece: &Piece, gradient: &[f32]| {
            let ParamEntry { id, spec, tensor } = &entries[piece.parameter()];
            tensor.set_gradient(grads, *id, TensorData::new(gradient.to_vec(), spec.shape.clone()));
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

    /// Lists the model's parameters, which must be those that the replica was made with.
    fn list_unchanged(&self, model: &impl Module) -> Result<Vec<ParamEntry>> {
        let entries = list_params(model);
        let specs = self.sync.specs();
        if entries.len() != specs.len() {
            refuse!(
                "the model has {} parameters, and had {} when the replica was made",
                entries.len(),
                specs.len()
            );
        }
        let mut pairs = zip(entries.iter().map(|entry| &entry.spec), specs);
        if let Some((now, then)) =
            pairs.find(|(now, then)| (&now.name, &now.shape) != (&then.name, &then.shape))
        {
            refuse!("the model has {now}, and had {then} when the replica was made");
        }
        Ok(entries)
    }

    /// `grads` is generic so that a caller with a `&mut` gets a future that is `Send`, which `&GradientsParams` is not.
    async fn push_all(
        &mut self,
        kind: PassKind,
        entries: &[ParamEntry],
        grads: impl Deref<Target = GradientsParams>,
        samples: usize,
    ) -> Result<()> {
        self.sync
            .push_all(kind, samples, move |sync, parameter| {
                let entry = &entries[parameter];
                match entry.tensor.gradient(&grads, entry.id)? {
                    Some(gradient) => sync.push(parameter, as_f32(&gradient.convert::<f32>())?),
                    None => Ok(()),
                }
            })
            .await
    }
}

fn as_f32(data: &TensorData) -> Result<&[f32]> {
    data.as_slice().map_err(Error::tensor)
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.sync).finish()
    }
}

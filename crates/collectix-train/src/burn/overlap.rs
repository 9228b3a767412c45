//! A backward pass that sends gradients while it computes the rest.
//!
//! burn's hook for a gradient that is ready is closed to other crates. So a mark cuts the graph: what follows it starts
//! from a new leaf. The stages between the marks are then differentiated one by one, from the last to the first, and each
//! passes the gradient of its input on to the stage before.
//!
//! burn does not show its graph either, so it cannot be asked whether an earlier stage will add to a parameter's gradient.
//! Instead the forward pass gets a copy of the model with lazy parameters, each of which notes the stage that first reads it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Gradients, Tensor};

use super::{ParamEntry, Replica, as_f32};
use crate::{Error, Result, Synchronizer};

/// burn adds up the gradients of a tensor's uses in the order of their depth in the graph. A leaf has no depth, so a use of
/// it together with a weight would count as deeper than a use of it alone. Behind this many views, the order is the same as without a mark.
const VIEWS: usize = 8;
const UNREAD: usize = usize::MAX;

/// Marks the places between a model's blocks, for [`Replica::backward`]. The default marks nothing, and serves when the
/// model is evaluated.
#[derive(Default)]
pub struct Marks(Option<Recording>);

#[derive(Default)]
struct Recording {
    cuts: RefCell<Vec<Cut>>,
    /// How many cuts there are, for the lazy parameters to read.
    stage: Arc<AtomicUsize>,
}

struct Cut {
    /// Differentiates the stage before the mark, given the flattened gradient of its output.
    backward: Box<dyn FnOnce(Tensor<1>) -> Gradients>,
    /// The start of the stage after the mark.
    input: Leaf,
}

/// A tensor whose gradient is summed over the stages.
struct Leaf {
    take_gradient: Box<TakeGradient>,
    sum: Option<Tensor<1>>,
}

type TakeGradient = dyn Fn(&mut Gradients) -> Option<Tensor<1>>;

impl Leaf {
    fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        Self { take_gradient: Box::new(move |grads| tensor.grad_remove(grads).map(flatten)), sum: None }
    }

    fn collect(&mut self, grads: &mut Gradients) {
        self.sum = self.sum.take().into_iter().chain((self.take_gradient)(grads)).reduce(Tensor::add);
    }
}

fn flatten<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

impl Marks {
    /// Returns the same values as `features`, from which the model must go on. When the backward pass gets back to this
    /// place, the gradients that are complete leave.
    ///
    /// Mark every computed tensor that needs a gradient and is used on both sides of a mark, as a long skip connection is.
    /// burn panics in the backward pass if it meets such a tensor twice.
    pub fn mark<const D: usize>(&self, features: Tensor<D>) -> Tensor<D> {
        let Some(recording) = self.0.as_ref().filter(|_| features.is_tracked()) else { return features };
        let input = features.clone().detach().require_grad();
        // The gradient of this sum with respect to `features` is exactly `gradient`.
        let backward = Box::new(move |gradient| flatten(features).mul(gradient).sum().backward());
        recording.cuts.borrow_mut().push(Cut { backward, input: Leaf::new(input.clone()) });
        recording.stage.fetch_add(1, Relaxed);
        (0..VIEWS).fold(input, |view, _| view.permute(std::array::from_fn::<_, D, _>(|axis| axis)))
    }
}

impl fmt::Debug for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Marks").field(&self.0.as_ref().map(|recording| recording.stage.load(Relaxed))).finish()
    }
}

impl Replica {
    /// Runs `forward`, which returns the loss, and then the backward pass. Each block's gradients travel while those of the
    /// blocks before it are computed. `forward` must use the model that it is given, and says where the blocks end with
    /// [`Marks::mark`].
    ///
    /// This stands in for `loss.backward()` in a step's last pass. It returns the loss, and an empty store, since the
    /// gradients are on their way. Give that store and the same `samples` to [`average`](Self::average) or
    /// [`step_sharded`](Self::step_sharded).
    ///
    /// ```no_run
    /// # use burn::nn::LinearConfig;
    /// # use burn::tensor::{Device, Tensor};
    /// # use collectix_train::{Options, burn::Replica};
    /// # collectix_train::block_on(async {
    /// # let device = Device::default().autodiff();
    /// # let mut model = [(); 2].map(|()| LinearConfig::new(2, 2).init(&device));
    /// # let mut replica = Replica::new(&collectix::init().await?, &mut model, Options::new()).await?;
    /// # let inputs = Tensor::<2>::ones([8, 2], &device);
    /// let (loss, mut grads) = replica.backward(&model, 8, |blocks, marks| {
    ///     let outputs = blocks.iter().fold(inputs, |features, block| block.forward(marks.mark(features)));
    ///     outputs.square().mean()
    /// })?;
    /// replica.average(&model, &mut grads, 8).await?;
    /// # assert_eq!(grads.len(), 4);
    /// # Ok::<(), collectix_train::Error>(()) }).unwrap();
    /// ```
    ///
    /// This call is not async, and does not wait for another rank. After an error or a panic in the backward pass the
    /// replica is spent, and the other ranks get an error.
    pub fn backward<M: Module>(
        &mut self,
        model: &M,
        samples: usize,
        forward: impl FnOnce(&M, &Marks) -> Tensor<1>,
    ) -> Result<(Tensor<1>, GradientsParams)> {
        let entries = self.list_unchanged(model)?;
        let recording = Recording::default();
        let mut watcher = Watcher { stage: Arc::clone(&recording.stage), watched: HashMap::new() };
        let marks = Marks(Some(recording));
        let loss = forward(&model.clone().map(&mut watcher), &marks);
        let cuts = marks.0.unwrap_or_default().cuts.into_inner();
        self.sync.overlap(samples, |sync| differentiate(sync, watcher.into_list(&entries), &loss, cuts))?;
        Ok((loss.detach(), GradientsParams::new()))
    }
}

/// Makes the parameters that need a gradient lazy.
struct Watcher {
    stage: Arc<AtomicUsize>,
    watched: HashMap<ParamId, (Leaf, Arc<AtomicUsize>)>,
}

/// A parameter that needs a gradient.
struct Watched {
    parameter: usize,
    leaf: Leaf,
    /// No stage before this one has used it.
    first_stage: usize,
}

impl Watcher {
    /// The parameters, from the last to the first.
    fn into_list(mut self, entries: &[ParamEntry]) -> Vec<Watched> {
        let watched = entries.iter().enumerate().rev().filter_map(|(parameter, entry)| {
            let (leaf, first_read) = self.watched.remove(&entry.id)?;
            // One that was not read may have been reached through another copy of the model, in any stage.
            let first_stage = Some(first_read.load(Relaxed)).filter(|&stage| stage != UNREAD).unwrap_or(0);
            Some(Watched { parameter, leaf, first_stage })
        });
        watched.collect()
    }
}

impl ModuleMapper for Watcher {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !param.is_require_grad() {
            return param;
        }
        let tensor = param.val();
        let new = || (Leaf::new(tensor.clone()), Arc::new(AtomicUsize::new(UNREAD)));
        let first_read = Arc::clone(&self.watched.entry(param.id).or_insert_with(new).1);
        let (stage, device, shape) = (Arc::clone(&self.stage), tensor.device(), tensor.shape());
        let read = move |_: &_, _| {
            first_read.fetch_min(stage.load(Relaxed), Relaxed);
            tensor
        };
        Param::uninitialized(param.id, read, device, true, shape)
    }
}

/// Pushes each parameter's gradient after the last stage that can add to it.
fn differentiate(
    sync: &mut Synchronizer,
    mut params: Vec<Watched>,
    loss: &Tensor<1>,
    mut cuts: Vec<Cut>,
) -> Result<()> {
    let mut grads = Some(loss.backward());
    loop {
        if let Some(grads) = &mut grads {
            params.iter_mut().for_each(|param| param.leaf.collect(grads));
            cuts.iter_mut().for_each(|cut| cut.input.collect(grads));
        }
        // A gradient that comes for a parameter that has already left is pushed too, which refuses it.
        for param in params.iter_mut().filter(|param| param.first_stage >= cuts.len()) {
            match param.leaf.sum.take() {
                Some(sum) => {
                    let gradient = sum.try_into_data().map_err(Error::tensor)?.convert::<f32>();
                    sync.push(param.parameter, as_f32(&gradient)?)?;
                }
                None if param.first_stage == cuts.len() && sync.specs()[param.parameter].is_trained => {
                    sync.skip(param.parameter)?;
                }
                None => {}
            }
        }
        let Some(Cut { backward, input }) = cuts.pop() else { return Ok(()) };
        grads = input.sum.map(backward);
    }
}

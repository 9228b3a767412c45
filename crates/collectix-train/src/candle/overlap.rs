//! A backward pass that sends gradients while it computes the rest.
//!
//! candle has no hook for a gradient that is ready. So a mark cuts the graph: what follows it starts from a new variable.
//! The stages between the marks are then differentiated one by one, from the last to the first, and each passes the
//! gradient of its input on to the stage before.

use std::cell::RefCell;
use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};

use super::{Replica, tensor};
use crate::{Result, Synchronizer};

/// Marks the places between a model's blocks, for [`Replica::backward`]. The default marks nothing, and serves when the
/// model is evaluated.
#[derive(Debug, Default)]
pub struct Marks(Option<RefCell<Vec<Cut>>>);

#[derive(Debug)]
struct Cut {
    /// The end of the stage before the mark.
    output: Tensor,
    /// The same values, as the start of the stage after it.
    input: Tensor,
}

impl Marks {
    /// Returns a copy of `features`, from which the model must go on. When the backward pass gets back to this place, the
    /// gradients that are complete leave.
    ///
    /// Mark every tensor that a later block uses. One that goes round a mark still gets the right gradient, but is
    /// differentiated twice.
    pub fn mark(&self, features: &Tensor) -> candle_core::Result<Tensor> {
        let is_computed = features.track_op() && !features.is_variable() && features.dtype().is_float();
        let Some(cuts) = self.0.as_ref().filter(|_| is_computed) else { return Ok(features.clone()) };
        let input = Var::from_tensor(features)?.into_inner();
        cuts.borrow_mut().push(Cut { output: features.clone(), input: input.clone() });
        Ok(input)
    }
}

impl Replica {
    /// Runs `forward`, which returns the loss, and then the backward pass. Each block's gradients travel while those of the
    /// blocks before it are computed. `forward` says where the blocks end, with [`Marks::mark`].
    ///
    /// This stands in for `loss.backward()` in a step's last pass. It returns the loss, and a store from which the replica's
    /// gradients have already been taken. Give that store and the same `samples` to [`average`](Self::average) or
    /// [`step_sharded`](Self::step_sharded).
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_nn::{VarBuilder, VarMap};
    /// # use collectix_train::{Options, candle::Replica};
    /// # collectix_train::block_on(async {
    /// # let vars = VarMap::new();
    /// # let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    /// # let blocks = [candle_nn::linear(2, 2, builder.pp(0))?, candle_nn::linear(2, 2, builder.pp(1))?];
    /// # let mut replica = Replica::new(&collectix::init().await?, &vars, Options::new()).await?;
    /// # let inputs = Tensor::ones((8, 2), DType::F32, &Device::Cpu)?;
    /// let (loss, mut grads) = replica.backward(8, |marks| {
    ///     let mut features = inputs.clone();
    ///     for block in &blocks {
    ///         features = marks.mark(&features)?.apply(block)?;
    ///     }
    ///     features.sqr()?.mean_all()
    /// })?;
    /// replica.average(&mut grads, 8).await?;
    /// # assert!(grads.get(blocks[0].weight()).is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// This call is not async, and does not wait for another rank. An error from `forward` changes nothing. After an error
    /// in the backward pass the replica is spent, and the other ranks get an error.
    pub fn backward(
        &mut self,
        samples: usize,
        forward: impl FnOnce(&Marks) -> candle_core::Result<Tensor>,
    ) -> Result<(Tensor, GradStore)> {
        self.check_unchanged()?;
        let marks = Marks(Some(RefCell::default()));
        let loss = forward(&marks)?;
        let cuts = marks.0.unwrap_or_default().into_inner();
        let vars = &self.vars;
        let others = self.sync.overlap(samples, |sync| differentiate(sync, vars, &loss, cuts))?;
        Ok((loss.detach(), others))
    }
}

/// Pushes each variable's gradient after the last stage that adds to it. Returns the gradients of all other variables.
fn differentiate(sync: &mut Synchronizer, vars: &[Var], loss: &Tensor, cuts: Vec<Cut>) -> Result<GradStore> {
    // From here on, the stages are in the order of the backward pass.
    let earlier = cuts.into_iter().rev().map(|cut| (cut.output, Some(cut.input)));
    let stages = Vec::from_iter([(loss.clone(), None)].into_iter().chain(earlier));
    let leaves = Vec::from_iter(stages.iter().map(|(output, _)| variables_behind(output)));
    let mut last_stage = HashMap::new();
    for (stage, leaves) in leaves.iter().enumerate() {
        last_stage.extend(leaves.iter().map(|leaf| (leaf.id(), stage)));
    }
    let mut complete_after = vec![Vec::new(); stages.len()];
    for parameter in (0..vars.len()).rev().filter(|&parameter| sync.specs()[parameter].is_trained) {
        complete_after[last_stage.get(&vars[parameter].id()).copied().unwrap_or(0)].push(parameter);
    }

    let mut sums = GradStore::default();
    for (((output, input), leaves), complete) in stages.into_iter().zip(leaves).zip(complete_after) {
        let root = match input {
            None => Some(output),
            Some(input) => sums.remove(&input).map(|gradient| seed(&output, &gradient)).transpose()?,
        };
        if let Some(root) = root {
            run_stage(root, &leaves, &mut sums)?;
        }
        for parameter in complete {
            match sums.remove(&vars[parameter]) {
                Some(gradient) => tensor::read(&gradient, |gradient| sync.push(parameter, gradient))?,
                None => sync.skip(parameter)?,
            }
        }
    }
    Ok(sums)
}

/// Adds a stage's gradients to `sums`.
fn run_stage(mut root: Tensor, leaves: &[Tensor], sums: &mut GradStore) -> Result<()> {
    // A variable that a later stage has used starts from its sum so far. candle then adds up its terms in the same
    // order as without marks, which gives the same bits.
    for leaf in leaves {
        if let Some(sum) = sums.get(leaf) {
            root = root.add(&seed(leaf, sum)?.to_dtype(root.dtype())?.to_device(root.device())?)?;
        }
    }
    let mut grads = root.backward()?;
    for leaf in leaves {
        if let Some(gradient) = grads.remove(leaf) {
            sums.insert(leaf, gradient.detach());
        }
    }
    Ok(())
}

/// A number whose gradient with respect to `tensor` is exactly `gradient`.
fn seed(tensor: &Tensor, gradient: &Tensor) -> candle_core::Result<Tensor> {
    tensor.mul(gradient)?.sum_all()
}

fn variables_behind(output: &Tensor) -> Vec<Tensor> {
    output.sorted_nodes().into_iter().filter(|node| node.is_variable()).cloned().collect()
}

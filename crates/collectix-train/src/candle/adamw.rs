//! An AdamW whose state can be read, which that of `candle_nn` does not allow.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use super::Resumable;

/// Stands in for [`candle_nn::AdamW`], whose state is private and so can be neither saved nor sent to a newcomer.
/// It takes the same settings and gives the same bits, so only the `use` line changes.
#[derive(Debug)]
pub struct AdamW {
    params: ParamsAdamW,
    updates: u64,
    tracked: HashMap<TensorId, Tracked>,
}

/// A variable, and the running averages of its gradient and of that gradient's square.
#[derive(Debug)]
struct Tracked {
    weights: Var,
    mean: Var,
    square: Var,
}

impl AdamW {
    /// An optimiser with the default settings, but for the learning rate.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// The settings.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Changes the settings from the next step on.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// Moves a running average towards `sample`, and returns it without the bias of having started at zero.
    fn advance(&self, average: &Var, decay: f64, sample: &Tensor) -> Result<Tensor> {
        let moved =
            average.as_detached_tensor().affine(decay, 0.0)?.add(&sample.affine(1.0 - decay, 0.0)?)?;
        average.set(&moved)?;
        let updates = i32::try_from(self.updates).unwrap_or(i32::MAX);
        moved.affine((1.0 - decay.powi(updates)).recip(), 0.0)
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let mut tracked = HashMap::new();
        for weights in vars.into_iter().filter(|var| var.dtype().is_float()) {
            let zeros = || Var::zeros(weights.shape(), weights.dtype(), weights.device());
            tracked.insert(weights.id(), Tracked { mean: zeros()?, square: zeros()?, weights });
        }
        Ok(Self { params, updates: 0, tracked })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        self.updates += 1;
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        for Tracked { weights, mean, square } in self.tracked.values() {
            let Some(gradient) = grads.get(weights) else { continue };
            let spread = self.advance(square, beta2, &gradient.sqr()?)?.sqrt()?.affine(1.0, eps)?;
            let change = self.advance(mean, beta1, gradient)?.div(&spread)?.affine(lr, 0.0)?;
            weights.set(&weights.as_detached_tensor().affine(1.0 - lr * weight_decay, 0.0)?.sub(&change)?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.params.lr = learning_rate;
    }
}

impl Resumable for AdamW {
    const TENSORS: &[&str] = &["first_moment", "second_moment"];

    fn tensors(&self, var: &Var) -> Vec<Var> {
        self.tracked
            .get(&var.id())
            .map_or(Vec::new(), |tracked| vec![tracked.mean.clone(), tracked.square.clone()])
    }

    fn updates(&mut self) -> Option<&mut u64> {
        Some(&mut self.updates)
    }
}

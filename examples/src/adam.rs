//! The Adam optimiser. Given the same gradients, every rank makes the same update to the bit.

use std::iter::zip;

use crate::model::Model;

const LEARNING_RATE: f32 = 2e-3;
const MEAN_DECAY: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.99;
/// Well above the rounding error of a gradient, which would otherwise be scaled up to a whole step.
const EPSILON: f32 = 1e-6;

/// Running averages of each weight's gradient.
pub struct Adam {
    layers: Vec<Vec<Moments>>,
    /// Each decay to the power of the number of updates. These are running products, because `powi` may round
    /// differently on another rank's machine.
    start: Moments,
}

#[derive(Clone, Copy, Default)]
struct Moments {
    mean: f32,
    square: f32,
}

impl Adam {
    /// An optimiser for this model.
    pub fn new(model: &Model) -> Self {
        let layers = model.layers().map(|weights| vec![Moments::default(); weights.len()]).collect();
        Self { layers, start: Moments { mean: 1.0, square: 1.0 } }
    }

    /// Moves the weights against the gradients, which are in the order of [`Model::layers`].
    pub fn update<'a>(&mut self, model: &mut Model, gradients: impl Iterator<Item = &'a [f32]>) {
        self.start.mean *= MEAN_DECAY;
        self.start.square *= SQUARE_DECAY;
        // The averages began at zero, and these undo that bias.
        let rate = LEARNING_RATE / (1.0 - self.start.mean);
        let unbias = (1.0 - self.start.square).recip();

        for (weights, (gradient, moments)) in zip(model.layers_mut(), zip(gradients, &mut self.layers)) {
            for (weight, (gradient, Moments { mean, square })) in zip(weights, zip(gradient, moments)) {
                *mean = MEAN_DECAY * *mean + (1.0 - MEAN_DECAY) * gradient;
                *square = SQUARE_DECAY * *square + (1.0 - SQUARE_DECAY) * gradient * gradient;
                *weight -= rate * *mean / ((*square * unbias).sqrt() + EPSILON);
            }
        }
    }
}

//! The Adam optimiser. Given the same gradients, every rank makes the same update to the bit.

use std::collections::HashMap;
use std::iter::zip;

use collectix_train::{Piece, State};

use crate::model::Model;

const LEARNING_RATE: f32 = 2e-3;
const MEAN_DECAY: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.99;
/// Well above the rounding error of a gradient, which would otherwise be scaled up to a whole step.
const EPSILON: f32 = 1e-6;

/// Running averages of each weight's gradient and of its square, for the pieces of the model that this rank updates.
pub struct Adam {
    means: HashMap<Piece, Vec<f32>>,
    squares: HashMap<Piece, Vec<f32>>,
    /// Each decay to the power of the number of updates. These are running products, because `powi` may round
    /// differently on another rank's machine.
    powers: [f32; 2],
}

impl Default for Adam {
    fn default() -> Self {
        Self { means: HashMap::new(), squares: HashMap::new(), powers: [1.0; 2] }
    }
}

impl Adam {
    /// Moves the weights against the gradients.
    pub fn update<'a>(&mut self, model: &mut Model, gradients: impl Iterator<Item = (&'a Piece, &'a [f32])>) {
        self.powers = [self.powers[0] * MEAN_DECAY, self.powers[1] * SQUARE_DECAY];
        // The averages began at zero, and these undo that bias.
        let rate = LEARNING_RATE / (1.0 - self.powers[0]);
        let unbias = (1.0 - self.powers[1]).recip();

        let mut layers = Vec::from_iter(model.layers_mut());
        for (piece, gradient) in gradients {
            let weights = &mut layers[piece.parameter()][piece.range()];
            let [means, squares] = [&mut self.means, &mut self.squares]
                .map(|pieces| pieces.entry(piece.clone()).or_insert_with(|| vec![0.0; gradient.len()]));
            for ((weight, gradient), (mean, square)) in zip(zip(weights, gradient), zip(means, squares)) {
                *mean = MEAN_DECAY * *mean + (1.0 - MEAN_DECAY) * gradient;
                *square = SQUARE_DECAY * *square + (1.0 - SQUARE_DECAY) * gradient * gradient;
                *weight -= rate * *mean / ((*square * unbias).sqrt() + EPSILON);
            }
        }
    }

    /// All that a checkpoint or a newcomer needs of this optimiser and its model.
    pub fn state<'a>(&'a mut self, model: &'a mut Model) -> State<'a> {
        State::new(model.layers_mut())
            .optimizer("mean", &mut self.means)
            .optimizer("square", &mut self.squares)
            .value("powers", &mut self.powers)
    }
}

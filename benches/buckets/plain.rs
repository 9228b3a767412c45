//! The layers of the examples, which hand each gradient to the synchroniser as it comes.

use std::hint::black_box;
use std::iter::zip;

use collectix::Group;
use collectix_examples::layer::Dense;
use collectix_train::{Options, Parameter, Synchronizer, block_on};
use fastrand::Rng;

use crate::{LAYERS, Outcome, Stack, WIDTH};

pub struct Layers {
    layers: Vec<Dense>,
    sync: Synchronizer,
    /// The input of every layer. The time of a backward pass does not depend on it.
    input: Vec<f32>,
}

impl Layers {
    fn backward(
        &mut self,
        batch: usize,
        start: impl FnOnce(),
        ready: impl Fn(&mut Synchronizer, usize, &[f32]) -> Outcome,
    ) -> Outcome {
        self.input.resize(batch * WIDTH, 0.5);
        let mut d_output = vec![1.0; batch * WIDTH];
        start();
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let gradient;
            (gradient, d_output) = layer.backward(&self.input, &d_output);
            ready(&mut self.sync, index, black_box(&gradient))?;
        }
        Ok(())
    }
}

impl Stack for Layers {
    const TARGET: f64 = 0.8;

    fn new(group: &Group) -> Outcome<Self> {
        let mut rng = Rng::with_seed(0);
        let mut layers = Vec::from_iter((0..LAYERS).map(|_| Dense::new(WIDTH, WIDTH, &mut rng)));
        let parameters = zip(0.., &mut layers).map(|(index, Dense { weights, .. })| {
            Parameter::new(format!("layer {index}"), &[weights.len()], weights)
        });
        let sync = block_on(Synchronizer::new(group, parameters, Options::new()))?;
        Ok(Self { layers, sync, input: Vec::new() })
    }

    fn alone(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.backward(batch, start, |_, _, _| Ok(()))
    }

    fn together(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.sync.begin(batch)?;
        self.backward(batch, start, |sync, layer, gradient| Ok(sync.push(layer, gradient)?))?;
        block_on(self.sync.finish())?;
        Ok(())
    }
}

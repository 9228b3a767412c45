//! burn's linear layers, with a mark before each.

use burn::nn::{Initializer, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};
use collectix::Group;
use collectix_train::burn::{Marks, Replica};
use collectix_train::{Options, block_on};

use crate::{LAYERS, Outcome, Stack, WIDTH};

pub struct Layers {
    layers: Vec<Linear>,
    replica: Replica,
    /// Kept as an optimiser's step would keep them, so that they are freed outside the timing.
    grads: GradientsParams,
}

fn loss(layers: &[Linear], batch: usize, marks: &Marks) -> Tensor<1> {
    let inputs = Tensor::<2>::ones([batch, WIDTH], &Device::flex().autodiff());
    layers.iter().fold(inputs, |features, layer| relu(layer.forward(marks.mark(features)))).mean()
}

impl Stack for Layers {
    const TARGET: f64 = 0.7;

    fn new(group: &Group) -> Outcome<Self> {
        // This gain keeps the gradients from shrinking to subnormal numbers, which are slow.
        let initializer = Initializer::KaimingUniform { gain: 2_f64.sqrt(), fan_out_only: false };
        let config = LinearConfig::new(WIDTH, WIDTH).with_initializer(initializer);
        let mut layers = Vec::from_iter((0..LAYERS).map(|_| config.init(&Device::flex().autodiff())));
        let replica = block_on(Replica::new(group, &mut layers, Options::new()))?;
        Ok(Self { layers, replica, grads: GradientsParams::new() })
    }

    fn alone(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.grads = GradientsParams::new();
        let loss = loss(&self.layers, batch, &Marks::default());
        start();
        self.grads = GradientsParams::from_grads(loss.backward(), &self.layers);
        Ok(())
    }

    fn together(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.grads = GradientsParams::new();
        let forward = |layers: &Vec<Linear>, marks: &Marks| {
            let loss = loss(layers, batch, marks);
            start();
            loss
        };
        (_, self.grads) = self.replica.backward(&self.layers, batch, forward)?;
        block_on(self.replica.average(&self.layers, &mut self.grads, batch))?;
        Ok(())
    }
}

//! candle's linear layers, with a mark before each.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_nn::{Linear, VarBuilder, VarMap, linear};
use collectix::Group;
use collectix_train::candle::{Marks, Replica};
use collectix_train::{Options, block_on};

use crate::{LAYERS, Outcome, Stack, WIDTH};

pub struct Layers {
    layers: Vec<Linear>,
    replica: Replica,
    /// Kept as an optimiser's step would keep them, so that they are freed outside the timing.
    grads: GradStore,
}

fn loss(layers: &[Linear], batch: usize, marks: &Marks) -> candle_core::Result<Tensor> {
    let inputs = Tensor::ones((batch, WIDTH), DType::F32, &Device::Cpu)?;
    layers.iter().try_fold(inputs, |features, layer| marks.mark(&features)?.apply(layer)?.relu())?.mean_all()
}

impl Stack for Layers {
    const TARGET: f64 = 0.7;

    fn new(group: &Group) -> Outcome<Self> {
        let vars = VarMap::new();
        let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
        let layers =
            (0..LAYERS).map(|layer| linear(WIDTH, WIDTH, builder.pp(layer))).collect::<Result<_, _>>()?;
        let replica = block_on(Replica::new(group, &vars, Options::new()))?;
        Ok(Self { layers, replica, grads: GradStore::default() })
    }

    fn alone(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.grads = GradStore::default();
        let loss = loss(&self.layers, batch, &Marks::default())?;
        start();
        self.grads = loss.backward()?;
        Ok(())
    }

    fn together(&mut self, batch: usize, start: impl FnOnce()) -> Outcome {
        self.grads = GradStore::default();
        let forward = |marks: &Marks| loss(&self.layers, batch, marks).inspect(|_| start());
        (_, self.grads) = self.replica.backward(batch, forward)?;
        block_on(self.replica.average(&mut self.grads, batch))?;
        Ok(())
    }
}

//! Trains a small transformer language model with burn, on any number of ranks.
//!
//! ```text
//! cargo build --release --example train_burn --features collectix-examples/burn
//! target/release/examples/train_burn book.txt
//! collectix run -n 4 -- target/release/examples/train_burn book.txt
//! target/release/examples/train_burn book.txt --simulate 16
//! ```

mod model;

use std::process::ExitCode;

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{Device, Int, Tensor};
use collectix::Group;
use collectix_examples::transformer::{self, Batch, EPSILON, LEARNING_RATE, Outcome, Task};
use collectix_train::Options;
use collectix_train::burn::Replica;

use self::model::Transformer;

fn main() -> ExitCode {
    transformer::main("train_burn", train)
}

async fn train(group: Group, task: &Task) -> Outcome {
    // Each rank draws different weights, and rank 0's replace the rest.
    let device = Device::flex().autodiff();
    device.seed(group.rank() as u64);
    let mut model = Transformer::new(task.dimensions, &device);
    let mut optimizer = AdamWConfig::new().with_epsilon(EPSILON as f32).init();
    let mut replica = Replica::new(&group, &mut model, Options::new().clip_norm(1.0)).await?;

    let mut progress = task.begin(&group, model.num_params());
    for step in 0..task.steps {
        let batch = task.batch(step, replica.group());
        let (loss, mut grads) = loss_and_gradients(&model, &batch, &device);
        let step = replica.average(&model, &mut grads, batch.passages).await?;
        model = optimizer.step(LEARNING_RATE, model, grads);

        let [loss] = replica.mean([loss.into()], batch.passages).await?;
        progress.advance(replica.group(), step, loss);
    }

    let (model, device) = (model.valid(), device.without_autodiff());
    let scores = |passage: &[u32]| {
        let inputs = Tensor::<1, Int>::from_data(passage, &device).unsqueeze();
        Ok(model.forward(inputs).into_data().try_into_vec()?)
    };
    task.end(replica.group(), &model.weights(), scores).await
}

fn loss_and_gradients(model: &Transformer, batch: &Batch, device: &Device) -> (f32, GradientsParams) {
    if batch.passages == 0 {
        return (0.0, GradientsParams::new());
    }
    let [inputs, targets] =
        [&batch.inputs, &batch.targets].map(|tokens| Tensor::<1, Int>::from_data(&tokens[..], device));
    let scores = model.forward(inputs.reshape([batch.passages as i64, -1]));
    let loss = CrossEntropyLossConfig::new().init(device).forward(scores, targets);
    let grads = GradientsParams::from_grads(loss.backward(), model);
    (loss.into_scalar(), grads)
}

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
use collectix_train::burn::{Marks, Replica};

use self::model::Transformer;

fn main() -> ExitCode {
    transformer::main("train_burn", train)
}

async fn train(group: Group, task: &Task) -> Outcome {
    let device = Device::flex().autodiff();
    device.seed(task.seed(&group));
    let mut model = Transformer::new(task.dimensions, &device);
    let mut optimizer = AdamWConfig::new().with_epsilon(EPSILON as f32).init();
    let mut replica = Replica::new(&group, &mut model, task.options()).await?;

    let mut progress = task.begin(&group, model.num_params());
    loop {
        let step = replica.next_step(&mut model, &mut optimizer).await?;
        if step >= task.steps {
            break;
        }
        let batch = task.batch(step, replica.group());
        let (loss, mut grads) = backward(&mut replica, &model, &batch, &device)?;
        let step = replica.average(&model, &mut grads, batch.passages).await?;
        model = optimizer.step(LEARNING_RATE, model, grads);

        // Under DiLoCo a mean in every step would make the ranks wait for each other, so rank 0 shows its own loss.
        let [loss] = match task.diloco {
            Some(_) => [loss.into()],
            None => replica.mean([loss.into()], batch.passages).await?,
        };
        progress.advance(replica.group(), step, loss);
    }
    if task.checkpoints.is_some() {
        replica.save(&model, &optimizer).await?;
    }
    replica.average_weights(&mut model).await?;

    let (model, device) = (model.valid(), device.without_autodiff());
    let scores = |passage: &[u32]| {
        let inputs = Tensor::<1, Int>::from_data(passage, &device).unsqueeze();
        Ok(model.forward(inputs, &Marks::default()).into_data().try_into_vec()?)
    };
    task.end(replica.group(), &model.weights(), scores).await
}

/// Returns the loss. Each block's gradients travel while the next block's are computed.
fn backward(
    replica: &mut Replica,
    model: &Transformer,
    batch: &Batch,
    device: &Device,
) -> Outcome<(f32, GradientsParams)> {
    if batch.passages == 0 {
        return Ok((0.0, GradientsParams::new()));
    }
    let [inputs, targets] =
        [&batch.inputs, &batch.targets].map(|tokens| Tensor::<1, Int>::from_data(&tokens[..], device));
    let (loss, grads) = replica.backward(model, batch.passages, |model, marks| {
        let scores = model.forward(inputs.reshape([batch.passages as i64, -1]), marks);
        CrossEntropyLossConfig::new().init(device).forward(scores, targets)
    })?;
    Ok((loss.into_scalar(), grads))
}

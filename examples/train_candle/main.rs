//! Trains a small transformer language model with candle, on any number of ranks.
//!
//! ```text
//! cargo build --release --example train_candle --features collectix-examples/candle
//! target/release/examples/train_candle book.txt
//! collectix run -n 4 -- target/release/examples/train_candle book.txt
//! target/release/examples/train_candle book.txt --simulate 16
//! ```

mod model;

use std::process::ExitCode;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use collectix::Group;
use collectix_examples::transformer::{self, Batch, EPSILON, LEARNING_RATE, Outcome, Task};
use collectix_train::candle::{AdamW, Marks, Replica};

use self::model::Transformer;

fn main() -> ExitCode {
    transformer::main("train_candle", train)
}

async fn train(group: Group, task: &Task) -> Outcome {
    let vars = VarMap::new();
    let model = Transformer::new(task.dimensions, &vars, task.seed(&group))?;
    let settings = ParamsAdamW { lr: LEARNING_RATE, eps: EPSILON, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(vars.all_vars(), settings)?;
    let mut replica = Replica::new(&group, &vars, task.options()).await?;

    let mut progress = task.begin(&group, model::weights(&vars)?.len());
    loop {
        let step = replica.next_step(&mut optimizer).await?;
        if step >= task.steps {
            break;
        }
        let batch = task.batch(step, replica.group());
        let (loss, mut grads) = backward(&mut replica, &model, &batch)?;
        let step = replica.average(&mut grads, batch.passages).await?;
        optimizer.step(&grads)?;

        // Under DiLoCo a mean in every step would make the ranks wait for each other, so rank 0 shows its own loss.
        let [loss] = match task.diloco {
            Some(_) => [loss.into()],
            None => replica.mean([loss.into()], batch.passages).await?,
        };
        progress.advance(replica.group(), step, loss);
    }
    if task.checkpoints.is_some() {
        replica.save(&mut optimizer).await?;
    }
    replica.average_weights().await?;

    let scores = |passage: &[u32]| {
        let inputs = Tensor::from_slice(passage, (1, ()), &Device::Cpu)?;
        Ok(model.forward(&inputs, &Marks::default())?.flatten_all()?.to_vec1()?)
    };
    task.end(replica.group(), &model::weights(&vars)?, scores).await
}

/// Returns the loss. Each block's gradients travel while the next block's are computed.
fn backward(
    replica: &mut Replica,
    model: &Transformer,
    batch: &Batch,
) -> candle_core::Result<(f32, GradStore)> {
    if batch.passages == 0 {
        return Ok((0.0, GradStore::default()));
    }
    let inputs = Tensor::from_slice(&batch.inputs, (batch.passages, ()), &Device::Cpu)?;
    let targets = Tensor::new(&batch.targets[..], &Device::Cpu)?;
    let forward = |marks: &Marks| candle_nn::loss::cross_entropy(&model.forward(&inputs, marks)?, &targets);
    let (loss, grads) = replica.backward(batch.passages, forward)?;
    Ok((loss.to_scalar()?, grads))
}

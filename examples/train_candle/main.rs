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
use candle_core::{Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};
use collectix::Group;
use collectix_examples::transformer::{self, Batch, EPSILON, LEARNING_RATE, Outcome, Task};
use collectix_train::Options;
use collectix_train::candle::Replica;

use self::model::Transformer;

fn main() -> ExitCode {
    transformer::main("train_candle", train)
}

async fn train(group: Group, task: &Task) -> Outcome {
    // Each rank draws different weights, and rank 0's replace the rest.
    let vars = VarMap::new();
    let model = Transformer::new(task.dimensions, &vars, group.rank() as u64)?;
    let settings = ParamsAdamW { lr: LEARNING_RATE, eps: EPSILON, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(vars.all_vars(), settings)?;
    let mut replica = Replica::new(&group, &vars, Options::new().clip_norm(1.0)).await?;

    let mut progress = task.begin(&group, model::weights(&vars)?.len());
    for step in 0..task.steps {
        let batch = task.batch(step, replica.group());
        let (loss, mut grads) = loss_and_gradients(&model, &batch)?;
        let step = replica.average(&mut grads, batch.passages).await?;
        optimizer.step(&grads)?;

        let [loss] = replica.mean([loss.into()], batch.passages).await?;
        progress.advance(replica.group(), step, loss);
    }

    let scores = |passage: &[u32]| {
        let inputs = Tensor::from_slice(passage, (1, ()), &Device::Cpu)?;
        Ok(model.forward(&inputs)?.flatten_all()?.to_vec1()?)
    };
    task.end(replica.group(), &model::weights(&vars)?, scores).await
}

fn loss_and_gradients(model: &Transformer, batch: &Batch) -> candle_core::Result<(f32, GradStore)> {
    if batch.passages == 0 {
        return Ok((0.0, GradStore::default()));
    }
    let inputs = Tensor::from_slice(&batch.inputs, (batch.passages, ()), &Device::Cpu)?;
    let targets = Tensor::new(&batch.targets[..], &Device::Cpu)?;
    let loss = candle_nn::loss::cross_entropy(&model.forward(&inputs)?, &targets)?;
    Ok((loss.to_scalar()?, loss.backward()?))
}

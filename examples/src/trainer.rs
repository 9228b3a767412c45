//! Data-parallel training: every rank holds the whole model, and works on its share of each batch.
//!
//! The ranks start from the same weights and an all-reduce gives them all the same bits, so they stay
//! identical without ever exchanging weights again.

use std::iter::zip;

use collectix::{Group, ReduceOp, Result};

use crate::adam::Adam;
use crate::corpus::{Corpus, Example};
use crate::model::Model;

/// The whole state of training. A clone is a checkpoint, which a group of any size can take further.
#[derive(Clone)]
pub struct Trainer {
    model: Model,
    adam: Adam,
    batch_size: usize,
    steps: u32,
}

impl Trainer {
    /// Starts every rank from rank 0's model. `batch_size` counts the examples of all ranks together.
    pub async fn start(group: &Group, mut model: Model, batch_size: usize) -> Result<Self> {
        for weights in model.layers_mut() {
            weights.copy_from_slice(&group.broadcast(weights.to_vec(), 0).await?);
        }
        Ok(Self { adam: Adam::new(&model), model, batch_size, steps: 0 })
    }

    /// Learns from the next batch, and returns its loss. A step that fails changes nothing.
    pub async fn step(&mut self, group: &Group, corpus: &Corpus) -> Result<f32> {
        let batch = corpus.batch(self.steps, self.batch_size);
        let (loss, gradients) = loss_and_gradients(group, &self.model, &batch).await?;
        self.adam.update(&mut self.model, &gradients);
        self.steps += 1;
        Ok(loss)
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u32 {
        self.steps
    }

    /// The model as it stands.
    pub fn model(&self) -> &Model {
        &self.model
    }
}

/// The mean loss over the whole batch and its gradient for each layer, of which each rank computes a share.
pub async fn loss_and_gradients(
    group: &Group,
    model: &Model,
    batch: &[Example],
) -> Result<(f32, Vec<Vec<f32>>)> {
    // Shares may differ in size or be empty, so an average of the ranks' means would be wrong. Each
    // divides by the size of the whole batch instead, and the results are summed.
    let bound = |rank| batch.len() * rank / group.size();
    let share = &batch[bound(group.rank())..bound(group.rank() + 1)];
    let (loss, backward) = model.forward(share, 1.0 / batch.len() as f32);
    let loss = group.all_reduce([loss], ReduceOp::Sum);

    // A call runs from the moment it is made: each layer's gradient travels while the next is computed.
    let mut in_flight = Vec::new();
    for gradient in backward {
        in_flight.push(group.all_reduce(gradient, ReduceOp::Sum));
    }

    let mut gradients = Vec::new();
    for work in in_flight.into_iter().rev() {
        gradients.push(work.await?);
    }
    let [loss] = loss.await?;
    Ok((loss, gradients))
}

/// The ranks whose weights differ from rank 0's in any bit.
pub async fn diverged_ranks(group: &Group, model: &Model) -> Result<Vec<usize>> {
    let mine: Vec<u32> = model.layers().flatten().map(|weight| weight.to_bits()).collect();
    let differs = group.broadcast(mine.clone(), 0).await? != mine;
    let verdicts = group.all_gather([differs]).await?;
    Ok(zip(0.., verdicts).filter_map(|(rank, differs)| differs.then_some(rank)).collect())
}

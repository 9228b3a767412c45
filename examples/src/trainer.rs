//! Data-parallel training: every rank holds the whole model, and works on its share of each batch.
//!
//! The ranks start from the same weights and get the same bits for each gradient, so they stay identical.

use collectix::Group;
use collectix_train::{Options, Parameter, Result, Sampler, Step, Synchronizer};

use crate::adam::Adam;
use crate::corpus::Corpus;
use crate::model::Model;

/// One rank's state of training.
pub struct Trainer<'a> {
    corpus: &'a Corpus,
    model: Model,
    adam: Adam,
    sync: Synchronizer,
    sampler: Sampler,
    steps: usize,
}

impl<'a> Trainer<'a> {
    /// Starts every rank from rank 0's model. `batch` counts the examples of all ranks together.
    pub async fn start(
        group: &Group,
        mut model: Model,
        corpus: &'a Corpus,
        batch: usize,
        options: Options,
    ) -> Result<Self> {
        let layers = model.layers_mut().enumerate();
        let parameters = layers
            .map(|(layer, weights)| Parameter::new(format!("layer {layer}"), &[weights.len()], weights));
        let sampler = Sampler::new(corpus.example_count(), batch, 0)?;
        // The layers are so small that by default all would share a bucket, which would leave at the very end.
        let sync =
            Synchronizer::new(group, parameters, options.bucket_bytes(64 << 10).sampler(sampler)).await?;
        Ok(Self { corpus, adam: Adam::default(), model, sync, sampler, steps: 0 })
    }

    /// Resumes, admits newcomers and starts checkpoints, as the options ask, and returns how many steps the job has completed.
    /// A job that is elastic or has checkpoints calls this before every step.
    pub async fn next_step(&mut self) -> Result<usize> {
        self.steps = self.sync.next_step(self.adam.state(&mut self.model)).await?;
        Ok(self.steps)
    }

    /// Writes a checkpoint, and waits until it is on disk.
    pub async fn save(&mut self) -> Result<()> {
        self.sync.save(self.adam.state(&mut self.model)).await
    }

    /// Learns from the next batch, and returns its mean loss over all ranks.
    pub async fn step(&mut self) -> Result<(Step, f64)> {
        let share = self.sampler.batch(self.steps, self.sync.group());
        let share = Vec::from_iter(share.into_iter().map(|start| self.corpus.example(start)));
        let (loss, backward) = self.model.forward(&share);

        // Each layer's gradient travels while the next is computed.
        self.sync.begin(share.len())?;
        for (layer, gradient) in backward {
            self.sync.push(layer, &gradient)?;
        }
        let step = self.sync.finish().await?;

        self.adam.update(&mut self.model, self.sync.gradients());
        // This sends something only if the optimiser is sharded.
        self.sync.gather(self.model.layers_mut()).await?;
        self.steps += 1;
        let [loss] = self.sync.mean([loss.into()], share.len()).await?;
        Ok((step, loss))
    }

    /// The ranks that are still training.
    pub fn group(&self) -> &Group {
        self.sync.group()
    }

    /// The model as it stands.
    pub fn model(&self) -> &Model {
        &self.model
    }
}

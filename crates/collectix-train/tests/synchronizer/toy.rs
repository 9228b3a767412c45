//! A model whose training can be worked out with no synchroniser: each sample pulls every weight to a target.

use std::collections::HashMap;
use std::iter::zip;

use collectix::Group;
use collectix_train::{Options, Piece, Result, Step, Synchronizer};

use crate::parameters;

pub const LENGTHS: [usize; 5] = [5, 0, 1, 40, 7];
/// It makes three buckets, of which one is shared and one is overfull.
pub const BUCKET_BYTES: usize = 32;
const RATE: f32 = 0.25;

pub type Weights = Vec<Vec<f32>>;

pub fn initial(rank: usize) -> Weights {
    LENGTHS.iter().map(|&len| (0..len).map(|index| (rank * 100 + index) as f32 / 8.0).collect()).collect()
}

/// The mean over `samples`.
pub fn gradient(parameter: usize, weights: &[f32], samples: &[usize]) -> Vec<f32> {
    let target = |index| {
        samples.iter().map(|sample| ((sample * 31 + parameter * 7 + index) as f32).sin()).sum::<f32>()
    };
    weights.iter().enumerate().map(|(index, weight)| weight - target(index) / samples.len() as f32).collect()
}

/// Gradient descent with momentum, whose state is `velocity`.
pub fn update(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], momentum: f32) {
    for (weight, (velocity, gradient)) in zip(weights, zip(velocity, gradient)) {
        *velocity = momentum * *velocity + gradient;
        *weight -= RATE * *velocity;
    }
}

/// The weights after one process has learnt from these batches.
pub fn alone(batches: impl IntoIterator<Item = Vec<usize>>, momentum: f32) -> Weights {
    let (mut weights, mut velocities) = (initial(0), LENGTHS.map(|len| vec![0.0; len]));
    for batch in batches {
        for (parameter, (weights, velocity)) in zip(&mut weights, &mut velocities).enumerate() {
            let gradient = gradient(parameter, weights, &batch);
            update(weights, velocity, &gradient, momentum);
        }
    }
    weights
}

pub struct Toy {
    pub sync: Synchronizer,
    pub weights: Weights,
    pub velocities: HashMap<Piece, Vec<f32>>,
    momentum: f32,
}

impl Toy {
    pub async fn start(group: &Group, options: Options, momentum: f32) -> Result<Self> {
        let mut weights = initial(group.rank());
        let sync =
            Synchronizer::new(group, parameters(&mut weights), options.bucket_bytes(BUCKET_BYTES)).await?;
        Ok(Self { sync, weights, velocities: HashMap::new(), momentum })
    }

    pub fn push(&mut self, parameter: usize, samples: &[usize]) -> Result<()> {
        self.sync.push(parameter, &gradient(parameter, &self.weights[parameter], samples))
    }

    pub fn backward(&mut self, samples: &[usize]) -> Result<()> {
        self.sync.begin(samples.len())?;
        (0..LENGTHS.len()).rev().try_for_each(|parameter| self.push(parameter, samples))
    }

    pub async fn finish_and_update(&mut self) -> Result<Step> {
        let step = self.sync.finish().await?;
        for (piece, gradient) in self.sync.gradients() {
            let velocity = self.velocities.entry(piece.clone()).or_insert_with(|| vec![0.0; gradient.len()]);
            update(&mut self.weights[piece.parameter()][piece.range()], velocity, gradient, self.momentum);
        }
        Ok(step)
    }

    pub async fn step(&mut self, samples: &[usize]) -> Result<Step> {
        self.backward(samples)?;
        let step = self.finish_and_update().await?;
        self.sync.gather(&mut self.weights).await?;
        Ok(step)
    }
}

#[track_caller]
pub fn assert_close(actual: &Weights, expected: &Weights, tolerance: f32) {
    for (actual, expected) in zip(actual.concat(), expected.concat()) {
        assert!((actual - expected).abs() <= tolerance, "{actual} is not {expected}");
    }
}

#[track_caller]
pub fn assert_identical<'a>(ranks: impl IntoIterator<Item = &'a Weights>) {
    let bits = |weights: &Weights| Vec::from_iter(weights.iter().flatten().map(|weight| weight.to_bits()));
    let ranks = Vec::from_iter(ranks.into_iter().map(bits));
    assert!(ranks.iter().all(|rank| *rank == ranks[0]), "the ranks have diverged");
}

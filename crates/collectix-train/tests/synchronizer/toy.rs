//! A model whose training can be worked out with no synchroniser: each sample pulls every weight to a target.

use std::collections::HashMap;
use std::iter::zip;

use collectix::Group;
use collectix_train::{Options, Piece, Result, Sampler, State, Step, Synchronizer};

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

pub const MOMENTUM: f32 = 0.5;

pub fn sampler() -> Sampler {
    Sampler::new(20, 6, 3).unwrap()
}

/// The weights after one process has learnt from the [`sampler`]'s first batches, with [`MOMENTUM`].
pub fn alone_to(steps: usize) -> Weights {
    let whole = &collectix::local(1).unwrap()[0];
    alone((0..steps).map(|step| sampler().batch(step, whole)), MOMENTUM)
}

/// The three ways of holding the optimiser's state.
pub fn each_sharding() -> [Options; 3] {
    let sharded = Options::new().sharded(true);
    [Options::new(), sharded.clone(), sharded.survive(true).second_copy(true)]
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

    fn lend(&mut self) -> (&mut Synchronizer, State<'_>) {
        let state = State::new(&mut self.weights).optimizer("velocity", &mut self.velocities);
        (&mut self.sync, state.value("momentum", &mut self.momentum))
    }

    pub async fn next_step(&mut self) -> Result<usize> {
        let (sync, state) = self.lend();
        sync.next_step(state).await
    }

    pub async fn save(&mut self) -> Result<()> {
        let (sync, state) = self.lend();
        sync.save(state).await
    }

    /// Learns from the [`sampler`]'s batches until the job has completed `steps`.
    pub async fn train_to(&mut self, steps: usize) -> Result<()> {
        loop {
            match self.next_step().await? {
                step if step < steps => self.step(&sampler().batch(step, self.sync.group())).await?,
                _ => return Ok(()),
            };
        }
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

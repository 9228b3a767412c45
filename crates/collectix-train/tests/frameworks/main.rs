//! The adapters. `scripts/test-train` runs these.

mod both;
mod burn;
mod candle;
#[path = "../synchronizer/drop_after.rs"]
mod drop_after;
#[path = "../synchronizer/job.rs"]
mod job;
mod overlap_burn;
mod overlap_candle;
mod resuming;
mod tensor_parallel;

use collectix::Group;
use collectix_train::{Options, Result, Step, block_on};
use futures::future::join_all;

const INPUTS: usize = 4;
const HIDDEN: usize = 16;
const LEARNING_RATE: f64 = 0.01;
/// So large that AdamW is not blind to the scale of a gradient.
const EPSILON: f64 = 0.01;
const WEIGHT_DECAY: f64 = 0.1;

/// A perceptron with its AdamW. Beside its two matrices it has `rare`, which only a few samples use, and
/// `idle`, which none does.
trait Learner {
    fn new(seed: usize) -> Self;
    /// The framework's own step, with nothing of ours in it.
    fn step_alone(&mut self, samples: &[usize]);
    async fn join(&mut self, group: &Group, options: Options) -> Result<()>;
    fn accumulate(&mut self, samples: &[usize]) -> Result<()>;
    async fn step(&mut self, samples: &[usize], sharded: bool) -> Result<Step>;
    async fn next_step(&mut self, sharded: bool) -> Result<usize>;
    async fn save(&mut self, sharded: bool) -> Result<()>;
    fn group(&self) -> &Group;
    fn weights(&self) -> Vec<f32>;
}

/// A sample of this number has an infinite target.
const POISON: usize = usize::MAX / 64;

struct Batch {
    inputs: Vec<f32>,
    targets: Vec<f32>,
    /// One for each sample that uses `rare`, if any does.
    rare: Option<Vec<f32>>,
}

impl Batch {
    fn of(samples: &[usize]) -> Self {
        let target = |&sample: &usize| if sample == POISON { f32::INFINITY } else { (sample as f32).cos() };
        let rare = Vec::from_iter(samples.iter().map(|sample| f32::from(sample % 11 == 0)));
        Self {
            inputs: samples.iter().flat_map(|&sample| noise(sample, INPUTS)).collect(),
            targets: samples.iter().map(target).collect(),
            rare: rare.contains(&1.0).then_some(rare),
        }
    }
}

fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn on_ranks<T>(ranks: usize, run: impl AsyncFn(Group) -> T) -> Vec<T> {
    block_on(join_all(collectix::local(ranks).unwrap().into_iter().map(|group| run(group))))
}

/// Compiles only if the adapters' futures can move between threads.
#[expect(dead_code)]
fn the_futures_are_send(
    on_candle: (&mut collectix_train::candle::Replica, &mut candle_core::backprop::GradStore),
    optimizer: &mut collectix_train::candle::ShardedOptimizer<candle_nn::SGD>,
    on_burn: (&mut collectix_train::burn::Replica, &mut ::burn::optim::GradientsParams),
    model: &mut ::burn::nn::Linear,
) {
    fn is_send(_: impl Send) {}
    is_send(on_candle.0.average(on_candle.1, 1));
    is_send(on_candle.0.step_sharded(optimizer, on_candle.1, 1));
    is_send(on_candle.0.broadcast());
    is_send(on_burn.0.average(model, on_burn.1, 1));
    is_send(on_burn.0.broadcast(model));
    is_send(on_candle.0.next_step(optimizer));
    is_send(on_candle.0.save(optimizer));
    is_send(on_candle.0.average_weights());
    is_send(on_burn.0.average_weights(model));
    is_send(on_burn.0.next_step(model, &mut ::burn::optim::SgdConfig::new().init()));
    is_send(on_burn.0.save(model, &::burn::optim::SgdConfig::new().init()));
}

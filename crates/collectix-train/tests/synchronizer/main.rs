//! The synchroniser and the sampler, with no framework.

mod averaging;
mod cancelling;
mod checkpoint_files;
mod checkpoint_kills;
mod checkpoints;
mod device;
mod diloco;
mod drop_after;
mod feedback;
mod growth;
mod job;
mod misuse;
mod pacing;
mod recovery;
mod restarts;
mod sampler;
mod second_copy;
mod sharding;
mod start;
mod toy;

use std::iter::zip;

use collectix::Group;
use collectix_train::{Options, Parameter, Synchronizer, block_on};
use futures::future::join_all;

fn on_ranks<T>(ranks: usize, run: impl AsyncFn(Group) -> T) -> Vec<T> {
    block_on(join_all(collectix::local(ranks).unwrap().into_iter().map(|group| run(group))))
}

/// A synchroniser of parameters with these lengths, which are named `p0`, `p1` and so on.
async fn start(group: &Group, lengths: &[usize], options: Options) -> Synchronizer {
    let mut weights = Vec::from_iter(lengths.iter().map(|&len| vec![0.0; len]));
    Synchronizer::new(group, parameters(&mut weights), options).await.unwrap()
}

fn parameters(weights: &mut [Vec<f32>]) -> impl Iterator<Item = Parameter<'_>> {
    zip(0.., weights).map(|(index, weights)| Parameter::new(format!("p{index}"), &[weights.len()], weights))
}

fn gradients(sync: &Synchronizer) -> Vec<(usize, Vec<f32>)> {
    sync.gradients().map(|(piece, gradient)| (piece.parameter(), gradient.to_vec())).collect()
}

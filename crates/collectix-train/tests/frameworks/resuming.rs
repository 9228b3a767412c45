//! With either framework, the state outlives the ranks that held it.

use std::path::Path;

use collectix_train::{Options, Sampler};

use crate::both::{ROUNDING, alone, assert_identical, distance, joined};
use crate::job::with_newcomers;
use crate::{Learner, on_ranks};

/// How the optimiser's state is held.
#[derive(Clone, Copy, PartialEq)]
enum Held {
    Whole,
    Sharded,
    Twice,
}

impl Held {
    fn options(self) -> Options {
        let options = Options::new().bucket_bytes(128).sharded(self != Self::Whole);
        options.survive(self == Self::Twice).second_copy(self == Self::Twice)
    }
}

/// Trains from wherever the folder says up to `steps`, saves, and returns the weights.
fn run<L: Learner>(folder: &Path, ranks: usize, held: Held, steps: usize) -> Vec<f32> {
    let (sampler, sharded) = (Sampler::new(100, 8, 0).unwrap(), held != Held::Whole);
    let weights = on_ranks(ranks, async |group| {
        let mut learner = joined::<L>(&group, held.options().checkpoints(folder, 4).sampler(sampler)).await;
        for step in learner.next_step(sharded).await.unwrap()..steps {
            learner.step(&sampler.batch(step, &group), sharded).await.unwrap();
            assert_eq!(learner.next_step(sharded).await.unwrap(), step + 1);
        }
        learner.save(sharded).await.unwrap();
        learner.weights()
    });
    assert_identical(&weights);
    weights[0].clone()
}

pub fn a_resumed_run_matches_to_the_bit_at_one_size_and_to_rounding_at_another<L: Learner>() {
    let in_stages = |stages: &[(usize, Held, usize)]| {
        let folder = tempfile::tempdir().unwrap();
        stages.iter().fold(Vec::new(), |_, &(ranks, held, steps)| run::<L>(folder.path(), ranks, held, steps))
    };
    let mut unbroken = Vec::new();
    for held in [Held::Whole, Held::Sharded, Held::Twice] {
        unbroken = in_stages(&[(4, held, 12)]);
        assert_identical(&[in_stages(&[(4, held, 0), (4, held, 5), (4, held, 12)]), unbroken.clone()]);
    }
    let resized =
        in_stages(&[(3, Held::Sharded, 3), (1, Held::Whole, 6), (5, Held::Twice, 9), (2, Held::Sharded, 12)]);
    assert!(distance(&resized, &unbroken) <= ROUNDING);
}

pub fn a_second_copy_outlives_its_first_holder<L: Learner>() {
    const LEAVES_AT: [usize; 5] = [2, 8, 4, 6, 8];
    let weights = on_ranks(5, async |group| {
        let mut learner = joined::<L>(&group, Held::Twice.options()).await;
        for step in 0..LEAVES_AT[group.rank()] {
            learner.next_step(true).await.unwrap();
            learner.step(&[5 * step + group.rank()], true).await.unwrap();
        }
        learner.weights()
    });
    let batch = |step| (0..5).filter(|&rank| step < LEAVES_AT[rank]).map(|rank| 5 * step + rank).collect();
    assert_identical(&[weights[1].clone(), weights[4].clone()]);
    assert!(distance(&weights[1], &alone::<L>((0..8).map(batch))) <= ROUNDING);
}

pub fn a_newcomer_goes_on_from_the_state_of_the_running_ranks<L: Learner>() {
    let batch = |step: usize| Vec::from_iter(4 * step..4 * step + 4);
    for held in [Held::Whole, Held::Sharded, Held::Twice] {
        let ends = with_newcomers(&collectix::Builder::new(), [2, 2], async |arrival| {
            let group = arrival.join().await;
            let mut learner = joined::<L>(&group, held.options().elastic(..)).await;
            let (sharded, mut steps_with_all) = (held != Held::Whole, 0);
            loop {
                let step = learner.next_step(sharded).await.unwrap();
                if step == 3 {
                    arrival.invite();
                }
                let (rank, size) = (learner.group().rank(), learner.group().size());
                steps_with_all += usize::from(size == 4);
                if steps_with_all > 3 {
                    return (step, learner.weights());
                }
                learner
                    .step(&Vec::from_iter(batch(step).into_iter().skip(rank).step_by(size)), sharded)
                    .await
                    .unwrap();
            }
        });
        let (steps, weights): (Vec<_>, Vec<_>) = ends.into_iter().unzip();
        assert_identical(&weights);
        // How many steps pass before the newcomers come is not fixed, and each may add its rounding.
        assert!(distance(&weights[3], &alone::<L>((0..steps[3]).map(batch))) <= steps[3] as f32 * ROUNDING);
    }
}

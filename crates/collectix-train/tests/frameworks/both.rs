//! What holds for either framework.

use std::env;
use std::iter::zip;

use collectix::Group;
use collectix::launch::{self, Job};
use collectix_train::{Options, Sampler, block_on};

use crate::drop_after::drop_after;
use crate::{Learner, POISON, on_ranks};

/// Makes a test of each function below and in `resuming`, for one framework.
macro_rules! tests {
    ($learner:ty) => {
        crate::both::tests!(
            resuming, $learner: a_resumed_run_matches_to_the_bit_at_one_size_and_to_rounding_at_another,
            a_second_copy_outlives_its_first_holder,
            a_newcomer_goes_on_from_the_state_of_the_running_ranks
        );
        crate::both::tests!(
            both, $learner: three_processes_match_one_over_fifty_steps,
            accumulation_and_empty_shares_match_one_process,
            the_survivors_go_on_with_identical_weights,
            a_sharded_step_that_overflows_updates_nothing,
            the_step_must_suit_the_options,
            a_future_that_is_dropped_at_any_await_misleads_no_rank
        );
    };
    ($module:ident, $learner:ty: $($test:ident),*) => {$(
        #[test]
        fn $test() {
            crate::$module::$test::<$learner>();
        }
    )*};
}
pub(crate) use tests;

/// A few units in the last place of a weight, which is under one.
pub const ROUNDING: f32 = 4.0 * f32::EPSILON;

pub fn alone<L: Learner>(batches: impl IntoIterator<Item = Vec<usize>>) -> Vec<f32> {
    let mut learner = L::new(0);
    batches.into_iter().for_each(|batch| learner.step_alone(&batch));
    learner.weights()
}

pub async fn joined<L: Learner>(group: &Group, options: Options) -> L {
    let mut learner = L::new(group.rank());
    learner.join(group, options).await.unwrap();
    learner
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    zip(a, b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
pub fn assert_identical(ranks: &[Vec<f32>]) {
    let bits = |weights: &[f32]| Vec::from_iter(weights.iter().map(|weight| weight.to_bits()));
    assert!(ranks.iter().all(|weights| bits(weights) == bits(&ranks[0])), "the ranks have diverged");
}

pub fn three_processes_match_one_over_fifty_steps<L: Learner>() {
    if !launch::is_rank() {
        let test = std::thread::current().name().unwrap().to_owned();
        let job = Job::new(3, env::current_exe().unwrap()).args(["--exact", &test, "--nocapture", "--quiet"]);
        return job.env("COLLECTIX_TIMEOUT", "120").run().unwrap();
    }
    let sampler = Sampler::new(100, 8, 0).unwrap();
    let whole = &collectix::local(1).unwrap()[0];
    let expected = alone::<L>((0..50).map(|step| sampler.batch(step, whole)));
    let moved = distance(&expected, &L::new(0).weights());
    assert!(moved > 0.1);

    let group = collectix::init().wait().unwrap();
    assert_eq!(group.size(), 3);
    for sharded in [false, true] {
        let mut learner = block_on(joined::<L>(&group, Options::new().bucket_bytes(128).sharded(sharded)));
        for step in 0..50 {
            block_on(learner.step(&sampler.batch(step, &group), sharded)).unwrap();
        }
        assert_identical(&group.all_gather_value(&learner.weights()).wait().unwrap());
        let error = distance(&learner.weights(), &expected);
        assert!(error <= ROUNDING, "a weight is off by {error:e}");
        if group.rank() == 0 {
            println!(
                "sharded({sharded}): weights moved by up to {moved:.2}, and are off by at most {error:.1e}"
            );
        }
    }
}

pub fn accumulation_and_empty_shares_match_one_process<L: Learner>() {
    for sharded in [false, true] {
        let weights = on_ranks(3, async |group| {
            let mut learner = joined::<L>(&group, Options::new().sharded(sharded)).await;
            for _ in 0..3 {
                if group.rank() == 0 {
                    learner.accumulate(&[10, 11]).unwrap();
                    learner.accumulate(&[12]).unwrap();
                }
                let last: &[usize] = [&[13][..], &[], &[14, 15]][group.rank()];
                assert_eq!(learner.step(last, sharded).await.unwrap().samples(), 6);
            }
            assert_eq!(learner.step(&[], sharded).await.unwrap().samples(), 0);
            learner.weights()
        });
        assert_identical(&weights);
        assert!(distance(&weights[0], &alone::<L>(vec![Vec::from_iter(10..16); 3])) <= ROUNDING);
    }
}

pub fn the_survivors_go_on_with_identical_weights<L: Learner>() {
    // The first goes before any optimiser has state, and the second takes some along if it is sharded.
    const LEAVES_AT: [usize; 4] = [6, 0, 9, 9];
    let batch = |step: usize| {
        Vec::from_iter((0..4).filter(|&rank| step < LEAVES_AT[rank]).map(|rank| 4 * step + rank))
    };
    for sharded in [false, true] {
        let histories = on_ranks(4, async |group| {
            let mut learner = joined::<L>(&group, Options::new().survive(true).sharded(sharded)).await;
            let mut history = Vec::new();
            for step in 0..LEAVES_AT[group.rank()] {
                learner.step(&[4 * step + group.rank()], sharded).await.unwrap();
                history.push(learner.weights());
            }
            history
        });
        let history = &histories[2];
        assert_identical(&[history.concat(), histories[3].concat()]);
        assert!(distance(&history[5], &alone::<L>((0..6).map(batch))) <= ROUNDING);

        let expected = alone::<L>((0..7).map(batch));
        let off = zip(&history[6], &expected).filter(|(a, b)| (*a - *b).abs() > ROUNDING).count();
        // Rank 0 had a quarter, and half of what rank 1 left.
        let lost = if sharded { 1..expected.len() * 3 / 8 + 2 } else { 0..1 };
        assert!(lost.contains(&off), "{off} weights were updated from other state");
        let still = zip(&history[7], &history[8]).filter(|(before, after)| before == after).count();
        assert!(still <= 2, "beside `rare` and `idle`, {still} weights have stopped learning");
    }
}

pub fn a_sharded_step_that_overflows_updates_nothing<L: Learner>() {
    on_ranks(2, async |group| {
        let mut learner = joined::<L>(&group, Options::new().sharded(true).clip_norm(f64::INFINITY)).await;
        let step = learner.step(&[[1, POISON][group.rank()]], true).await.unwrap();
        assert!(!step.norm().unwrap().is_finite());
        learner.step(&[group.rank()], true).await.unwrap();
        assert!(distance(&learner.weights(), &alone::<L>([vec![0, 1]])) <= ROUNDING);
    });
}

pub fn the_step_must_suit_the_options<L: Learner>() {
    on_ranks(1, async |group| {
        for (sharded, advice) in [(false, "needs `Options::sharded(true)`"), (true, "call `step_sharded`")] {
            let mut learner = joined::<L>(&group, Options::new().sharded(sharded)).await;
            assert!(learner.step(&[0], !sharded).await.unwrap_err().to_string().ends_with(advice));
            assert_eq!(learner.step(&[0], sharded).await.unwrap().completed(), 1);
        }
    });
}

pub fn a_future_that_is_dropped_at_any_await_misleads_no_rank<L: Learner>() {
    let expected = alone::<L>([vec![0, 1]]);
    for sharded in [false, true] {
        let is_whole = |&pendings: &usize| {
            let outcomes = on_ranks(2, async |group| {
                let mut learner = L::new(group.rank());
                let train = async {
                    learner.join(&group, Options::new().sharded(sharded)).await?;
                    learner.step(&[group.rank()], sharded).await
                };
                let outcome = drop_after(if group.rank() == 0 { pendings } else { usize::MAX }, train).await;
                if let Some(Ok(_)) = outcome {
                    assert!(distance(&learner.weights(), &expected) <= ROUNDING);
                }
                outcome.is_some()
            });
            outcomes[0]
        };
        assert!((1..1000).find(is_whole).is_some_and(|pendings| pendings > 1));
    }
}

//! Training goes on when ranks are lost.

use std::collections::BTreeSet;
use std::time::Duration;

use collectix::ErrorKind;
use collectix_sim::{Fault, Simulation, inject};
use collectix_train::{Error, Options};

use crate::on_ranks;
use crate::sharding::assert_partition;
use crate::toy::{self, Toy, assert_close, assert_identical};

#[test]
fn the_survivors_learn_from_their_own_samples() {
    const LEAVES_AT: [usize; 5] = [2, 9, 4, 4, 9];
    let batch = |step: usize| {
        Vec::from_iter((0..5).filter(|&rank| step < LEAVES_AT[rank]).map(|rank| 5 * step + rank))
    };
    for sharded in [false, true] {
        // A lost rank takes its share of a sharded optimiser's state with it.
        let momentum = if sharded { 0.0 } else { 0.5 };
        let toys = on_ranks(5, async |group| {
            let mut toy =
                Toy::start(&group, Options::new().survive(true).sharded(sharded), momentum).await.unwrap();
            for index in 0..6 {
                if index == LEAVES_AT[group.rank()] {
                    return None;
                }
                let step = toy.step(&[5 * index + group.rank()]).await.unwrap();
                assert_eq!((step.completed(), step.samples()), (index as u64 + 1, batch(index).len() as u64));
                assert_eq!(toy.sync.group().size(), batch(index).len());
            }
            Some(toy)
        });
        let toys = Vec::from_iter(toys.into_iter().flatten());
        assert_identical(toys.iter().map(|toy| &toy.weights));
        assert_close(&toys[0].weights, &toy::alone((0..6).map(batch), momentum), 1e-6);
        if sharded {
            assert_partition(&toys);
        }
    }
}

#[test]
fn the_pieces_of_a_rank_that_is_lost_before_the_gather_stay_as_they_were() {
    let ends = on_ranks(3, async |group| {
        let mut toy = Toy::start(&group, Options::new().survive(true).sharded(true), 0.0).await.unwrap();
        toy.backward(&[group.rank()]).unwrap();
        toy.finish_and_update().await.unwrap();
        if group.rank() != 1 {
            toy.sync.gather(&mut toy.weights).await.unwrap();
        }
        (toy.weights, toy.velocities)
    });
    let (before, mut expected) = (toy::initial(0), toy::alone([vec![0, 1, 2]], 0.0));
    for piece in ends[1].1.keys() {
        expected[piece.parameter()][piece.range()].copy_from_slice(&before[piece.parameter()][piece.range()]);
    }
    assert_identical([&ends[0].0, &ends[2].0]);
    assert_close(&ends[0].0, &expected, 1e-6);
}

#[test]
fn without_the_option_a_lost_rank_is_an_error_that_names_it() {
    on_ranks(3, async |group| {
        let mut toy = Toy::start(&group, Options::new(), 0.0).await.unwrap();
        group.barrier().await.unwrap();
        if group.rank() != 1 {
            let Err(Error::Collective(error)) = toy.step(&[0]).await else { panic!("the step went through") };
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
        }
    });
}

#[test]
fn a_mismatch_is_not_tried_again() {
    on_ranks(2, async |group| {
        let mut toy = Toy::start(&group, Options::new().survive(true), 0.0).await.unwrap();
        let error = match group.rank() {
            0 => toy.sync.mean([0.0], 1).await.unwrap_err(),
            _ => toy.sync.mean([0.0, 0.0], 1).await.unwrap_err(),
        };
        assert!(matches!(&error, Error::Collective(error) if error.kind() == ErrorKind::Mismatch), "{error}");
    });
}

#[test]
fn a_crash_at_any_moment_leaves_the_survivors_at_one_step_with_one_set_of_weights() {
    const STEPS: usize = 4;
    let mut first_short_steps = BTreeSet::new();
    for (seed, sharded) in (0..100).flat_map(|seed| [(seed, false), (seed, true)]) {
        let victim = seed as usize % 4;
        let network = "ranks_per_host = 1\nnetwork.connect = 0".parse().unwrap();
        let report = Simulation::new(4).seed(seed).network(network).run(async |group| {
            let mut toy =
                Toy::start(&group, Options::new().survive(true).sharded(sharded), 0.0).await.unwrap();
            if group.rank() == victim {
                let window = Duration::ZERO..Duration::from_micros(1500);
                inject(Fault::crash(victim).within(window)).await;
            }
            let mut samples = Vec::new();
            for index in 0..STEPS {
                samples.push(toy.step(&[4 * index + group.rank()]).await.unwrap().samples());
            }
            (samples, toy.weights)
        });
        let ends = Vec::from_iter(report.unwrap().into_results().into_iter().flatten());
        let (samples, weights) = &ends[0];
        assert!(ends.len() >= 3 && ends.iter().all(|end| end.0 == *samples), "seed {seed}");
        assert_identical(ends.iter().map(|end| &end.1));
        first_short_steps.insert(samples.iter().position(|&count| count == 3));
        // A sharded rank may take one update of its pieces with it.
        if !sharded {
            let took_part = |step: usize, rank| samples[step] == 4 || rank != victim;
            let batch =
                |step| (0..4).filter(|&rank| took_part(step, rank)).map(|rank| 4 * step + rank).collect();
            assert_close(weights, &toy::alone((0..STEPS).map(batch), 0.0), 1e-6);
        }
    }
    assert!((0..STEPS).all(|step| first_short_steps.contains(&Some(step))), "{first_short_steps:?}");
}

#[test]
fn a_rank_that_leaves_at_once_does_not_fail_a_slower_one_that_is_still_getting_the_weights() {
    let simulation = Simulation::new(3).fault(collectix_sim::Fault::straggler(2, 1000.0));
    let report = simulation.run(async |group| {
        let mut weights = [[group.rank() as f32]; 20];
        let parameters = weights.iter_mut().enumerate();
        let parameters = parameters
            .map(|(index, weight)| collectix_train::Parameter::new(index.to_string(), &[1], &mut weight[..]));
        let mut joining = std::pin::pin!(collectix_train::Synchronizer::new(
            &group,
            parameters,
            Options::new().survive(true)
        ));
        let mut sync = loop {
            match futures::poll!(&mut joining) {
                std::task::Poll::Ready(sync) => break sync.unwrap(),
                std::task::Poll::Pending => collectix_sim::compute(std::time::Duration::from_millis(1)).await,
            }
        };
        if group.rank() != 1 {
            sync.accumulate(1).unwrap();
            sync.finish().await.unwrap();
        }
        sync.group().size()
    });
    assert_eq!(report.unwrap().into_results(), [Some(2), Some(3), Some(2)]);
}

//! Newcomers join a job that is training.

use std::time::Duration;

use collectix::{Builder, ErrorKind};
use collectix_sim::Simulation;
use collectix_train::{Error, Options};

use crate::checkpoints::run;
use crate::job::with_newcomers;
use crate::sharding::assert_partition;
use crate::toy::{self, MOMENTUM, Toy, assert_close, assert_identical, each_sharding};

/// Trains until the group has `size` ranks, and then for three steps more. Returns how many steps the job has completed.
async fn train_until_there_are(toy: &mut Toy, size: usize) -> usize {
    let mut step = toy.next_step().await.unwrap();
    while toy.sync.group().size() != size {
        step += 1;
        toy.train_to(step).await.unwrap();
    }
    toy.train_to(step + 3).await.unwrap();
    step + 3
}

#[test]
fn newcomers_get_the_weights_the_optimiser_and_the_step() {
    for (case, options) in each_sharding().into_iter().enumerate() {
        let (steps, toys): (Vec<_>, Vec<_>) = with_newcomers(&Builder::new(), [2, 3], async |arrival| {
            let group = arrival.join().await;
            let momentum = if group.is_newcomer() { 0.0 } else { MOMENTUM };
            let mut toy = Toy::start(&group, options.clone().elastic(..), momentum).await.unwrap();
            toy.train_to(3).await.unwrap();
            arrival.invite();
            (train_until_there_are(&mut toy, 5).await, toy)
        })
        .into_iter()
        .unzip();
        assert_eq!(steps, [steps[0]; 5]);
        assert_identical(toys.iter().map(|toy| &toy.weights));
        assert_close(&toys[4].weights, &toy::alone_to(steps[0]), 1e-5);
        if case == 1 {
            assert_partition(&toys);
        }
    }
}

#[test]
fn a_spare_waits_at_the_greatest_size_and_fills_the_gap_below_the_least() {
    let ends = with_newcomers(&Builder::new(), [3, 1], async |arrival| {
        let group = arrival.join().await;
        let mut toy = Toy::start(&group, Options::new().elastic(3..=3), MOMENTUM).await.unwrap();
        arrival.invite();
        let mut step = toy.next_step().await.unwrap();
        if !group.is_newcomer() {
            while toy.sync.mean([group.newcomers_waiting() as f64], 1).await.unwrap() == [0.0] {}
            toy.train_to(3).await.unwrap();
            assert_eq!((toy.sync.group().size(), toy.sync.group().world_rank(2)), (3, Some(2)));
            if arrival.index == 0 {
                return None;
            }
            toy.sync.mean([0.0], 1).await.unwrap();
            step = toy.next_step().await.unwrap();
        }
        assert_eq!((step, toy.sync.group().size()), (3, 3));
        toy.train_to(6).await.unwrap();
        Some(toy.weights)
    });
    assert_identical(ends.iter().flatten());
    assert_close(ends[3].as_ref().unwrap(), &toy::alone_to(6), 1e-6);
}

#[test]
fn a_job_that_stays_too_small_saves_its_state_and_times_out() {
    let folder = tempfile::tempdir().unwrap();
    let report = Simulation::new(3).timeout(Duration::from_secs(5)).run(async |group| {
        let options = Options::new().elastic(3..).checkpoints(folder.path(), 100);
        let mut toy = Toy::start(&group, options, MOMENTUM).await.unwrap();
        toy.train_to(2).await.unwrap();
        if group.rank() != 0 {
            let Err(Error::Collective(error)) = toy.train_to(9).await else { panic!("it went on") };
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        }
        toy.weights
    });
    let (step, weights) = run(folder.path(), 1, &Options::new(), 3);
    assert_eq!((step, Some(weights)), (3, report.unwrap().into_results().remove(2)));
}

#[test]
fn a_newcomer_that_does_not_fit_is_told_why_and_the_job_goes_on() {
    with_newcomers(&Builder::new(), [2, 1], async |arrival| {
        let group = arrival.join().await;
        let options = Options::new().elastic(..).clip_norm(if group.is_newcomer() { 1.0 } else { 1e9 });
        let mut toy = Toy::start(&group, options, MOMENTUM).await.unwrap();
        if group.is_newcomer() {
            let error = toy.next_step().await.unwrap_err();
            return assert!(error.to_string().ends_with("has clip_norm(1)"), "{error}");
        }
        toy.next_step().await.unwrap();
        arrival.invite();
        while toy.sync.mean([group.newcomers_waiting() as f64], 1).await.unwrap() == [0.0] {}
        toy.train_to(4).await.unwrap();
        assert_eq!(toy.sync.group().size(), 2);
        assert_close(&toy.weights, &toy::alone_to(4), 1e-6);
    });
}

#[test]
fn founders_that_differ_all_get_the_error() {
    crate::on_ranks(3, async |group| {
        let options = Options::new().elastic(..).sharded(group.rank() == 1);
        let error = Toy::start(&group, options, 0.0).await.unwrap().next_step().await.unwrap_err();
        assert!(matches!(error, Error::Mismatch { rank: 1, .. }), "{error}");
    });
}

#[test]
fn newcomers_that_are_left_alone_resume_from_a_checkpoint_or_say_that_the_state_is_lost() {
    let folder = tempfile::tempdir().unwrap();
    for has_checkpoint in [false, true] {
        if has_checkpoint {
            run(folder.path(), 1, &Options::new(), 4);
        }
        with_newcomers(&Builder::new(), [2, 3], async |arrival| {
            let group = arrival.join().await;
            arrival.invite();
            if !group.is_newcomer() {
                return drop(group.grow_to(5..).await.unwrap());
            }
            let options = Options::new().elastic(..).checkpoints(folder.path(), 100);
            match Toy::start(&group, options, MOMENTUM).await.unwrap().next_step().await {
                Ok(step) => assert!(has_checkpoint && step == 4),
                Err(error) => assert!(!has_checkpoint && matches!(error, Error::StateLost), "{error}"),
            }
        });
    }
}

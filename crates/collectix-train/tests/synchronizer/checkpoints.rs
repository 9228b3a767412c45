//! Writing checkpoints, and resuming from them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use collectix::{bf16, f16};
use collectix_sim::{Fault, Simulation, inject};
use collectix_train::{Error, Options, Parameter, State, Synchronizer};
use tempfile::tempdir;

use crate::on_ranks;
use crate::toy::{self, MOMENTUM, Toy, Weights, assert_close, assert_identical, each_sharding};

pub fn names(folder: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(entries);
    names.sort();
    names
}

pub fn name(step: usize) -> String {
    format!("step-{step:010}.safetensors")
}

/// Trains from wherever the folder says up to `steps`, and saves. Returns the step that it started at, and the weights.
pub fn run(folder: &Path, ranks: usize, options: &Options, steps: usize) -> (usize, Weights) {
    let mut ends = on_ranks(ranks, async |group| {
        let options = options.clone().checkpoints(folder, 1000).sampler(toy::sampler());
        let mut toy = Toy::start(&group, options, MOMENTUM).await.unwrap();
        let first = toy.next_step().await.unwrap();
        toy.train_to(steps).await.unwrap();
        toy.save().await.unwrap();
        (first, toy.weights)
    });
    assert_identical(ends.iter().map(|(_, weights)| weights));
    ends.remove(0)
}

#[test]
fn a_resumed_run_matches_an_unbroken_one_to_the_bit() {
    for options in each_sharding() {
        let (whole, broken) = (tempdir().unwrap(), tempdir().unwrap());
        run(broken.path(), 5, &options, 3);
        let (first, weights) = run(broken.path(), 5, &options, 9);
        assert_eq!(first, 3);
        assert_identical([&weights, &run(whole.path(), 5, &options, 9).1]);
    }
}

#[test]
fn a_checkpoint_loads_at_any_size_and_with_any_sharding() {
    let (folder, mut steps) = (tempdir().unwrap(), 0);
    // Of 64 ranks, some have no piece.
    for ranks in [3, 1, 64, 2, 7] {
        for options in each_sharding() {
            let (first, weights) = run(folder.path(), ranks, &options, steps + 1);
            assert_eq!(first, steps);
            steps += 1;
            assert_close(&weights, &toy::alone_to(steps), 2e-6);
        }
    }
}

#[test]
fn the_folder_need_not_be_shared() {
    let machines = [(); 3].map(|()| tempdir().unwrap());
    run(machines[0].path(), 1, &Options::new(), 2);
    run(machines[2].path(), 1, &Options::new(), 5);
    on_ranks(3, async |group| {
        let options = Options::new().sharded(true).checkpoints(machines[group.rank()].path(), 100);
        let mut toy = Toy::start(&group, options, MOMENTUM).await.unwrap();
        assert_eq!(toy.next_step().await.unwrap(), 5);
        toy.train_to(7).await.unwrap();
        assert_close(&toy.weights, &toy::alone_to(7), 1e-6);
    });
}

/// The simulator's worker ends each write at once, so none is put off.
#[test]
fn checkpoints_come_at_their_interval_and_only_the_newest_are_kept() {
    let folder = tempdir().unwrap();
    for stranger in ["notes.txt", "step-1.safetensors"] {
        fs::write(folder.path().join(stranger), "not ours").unwrap();
    }
    fs::write(folder.path().join("step-abcdef.partial"), "left by a writer that died").unwrap();
    let options = Options::new().checkpoints(folder.path(), 3).keep_checkpoints(3);
    let train = async |group| Toy::start(&group, options.clone(), MOMENTUM).await?.train_to(14).await;
    assert!(Simulation::new(2).run(train).unwrap().survivors().all(|(_, result)| result.is_ok()));
    assert_eq!(names(folder.path()), ["notes.txt", &name(6), &name(9), &name(12), "step-1.safetensors"]);
}

#[test]
fn a_crash_at_any_moment_leaves_a_checkpoint_of_what_the_survivors_have() {
    for seed in 0..60 {
        let (folder, victim) = (tempdir().unwrap(), seed % 2);
        let options = each_sharding()[seed % 3].clone().survive(true).checkpoints(folder.path(), 2);
        let network = "ranks_per_host = 1\nnetwork.connect = 0".parse().unwrap();
        let report = Simulation::new(4).seed(seed as u64).network(network).run(async |group| {
            let mut toy = Toy::start(&group, options.clone(), MOMENTUM).await.unwrap();
            if group.rank() == victim {
                inject(Fault::crash(victim).within(Duration::from_micros(100)..Duration::from_millis(3)))
                    .await;
            }
            toy.train_to(4).await.unwrap();
            toy.save().await.unwrap();
            toy.weights
        });
        let (first, weights) = run(folder.path(), 1, &Options::new(), 4);
        assert_eq!(first, 4, "seed {seed}");
        assert_identical(report.unwrap().into_results().iter().flatten().chain([&weights]));
    }
}

#[test]
fn a_write_that_fails_is_told_to_every_rank_and_training_can_go_on() {
    let parent = tempdir().unwrap();
    let folder = parent.path().join("run");
    run(&folder, 1, &Options::new(), 1);
    // A file cannot take the name of a folder.
    let obstacle = folder.join(name(2));
    let report = Simulation::new(2).run(async |group| {
        let mut toy = Toy::start(&group, Options::new().checkpoints(&folder, 2), MOMENTUM).await.unwrap();
        toy.next_step().await.unwrap();
        fs::create_dir_all(&obstacle).unwrap();
        let error = toy.train_to(4).await.unwrap_err();
        assert!(matches!(&error, Error::Checkpoint { rank: 0, path, .. } if *path == obstacle), "{error}");
        assert!(error.to_string().contains("it cannot be written"), "{error}");
        assert_eq!(names(&folder), [name(1), name(2)]);
        group.barrier().await.unwrap();
        toy.train_to(4).await.unwrap();
        toy.weights
    });
    assert_close(&report.unwrap().into_results()[1].take().unwrap(), &toy::alone_to(4), 1e-6);
    assert_eq!(run(&folder, 1, &Options::new(), 4).0, 4);
}

#[test]
fn narrow_and_frozen_weights_and_values_come_back_exactly() {
    let folder = tempdir().unwrap();
    let mut ends = [1.7, 0.0].map(|value: f32| {
        (
            vec![bf16::from_f32(value); 3],
            vec![f16::from_f32(value); 2],
            (f64::from(value).sqrt(), value.to_string()),
        )
    });
    let expected = ends[0].clone();
    for (trained, frozen, extra) in &mut ends {
        let group = &collectix::local(1).unwrap()[0];
        collectix_train::block_on(async {
            let parameters =
                [Parameter::new("a/b", &[3], trained), Parameter::new("c", &[2], frozen).frozen()];
            let options = Options::new().checkpoints(folder.path(), 1);
            let mut sync = Synchronizer::new(group, parameters, options).await.unwrap();
            for saves in [false, true] {
                let weights: [&mut dyn collectix_train::Values; 2] = [trained, frozen];
                let state = State::new(weights).value("extra", extra);
                if saves {
                    sync.save(state).await.unwrap()
                } else {
                    assert_eq!(sync.next_step(state).await.unwrap(), 0)
                }
            }
        });
    }
    assert_eq!(ends[1], expected);
}

#[test]
fn misuse_is_refused() {
    let folder = tempdir().unwrap();
    let saving = || Options::new().checkpoints(folder.path(), 1);
    on_ranks(1, async |group| {
        let cases = [
            (Options::new().checkpoints(folder.path(), 0), "every 0 steps"),
            (saving().keep_checkpoints(0), "keep_checkpoints is 0"),
            (Options::new().sharded(true).second_copy(true), "second_copy needs"),
            (Options::new().elastic(3..3), "the least is 3, and the greatest 2"),
            (Options::new().elastic(..).survive(false), "cannot go with survive(false)"),
        ];
        for (options, reason) in cases {
            let error = Toy::start(&group, options, 0.0).await.err().unwrap();
            assert!(error.to_string().contains(reason), "{error}");
        }
        let error = Toy::start(&group, Options::new(), 0.0).await.unwrap().save().await.unwrap_err();
        assert!(error.to_string().contains("needs `Options::checkpoints`"), "{error}");

        let Toy { mut sync, mut weights, .. } = Toy::start(&group, saving(), 0.0).await.unwrap();
        assert!(sync.begin(1).unwrap_err().to_string().ends_with("training starts with `next_step`"));
        let mut refusal = async |state: State<'_>| sync.next_step(state).await.unwrap_err().to_string();
        let (pieces, value) = (&mut HashMap::new(), &mut 0);
        assert!(refusal(State::new(&mut weights[1..])).await.ends_with("4 weights, for 5 parameters"));
        assert!(refusal(State::new(&mut weights).optimizer("a/b", pieces)).await.ends_with("contain a `/`"));
        assert!(
            refusal(State::new(&mut weights).optimizer("a", pieces).value("a", value))
                .await
                .ends_with("named \"a\"")
        );
        assert_eq!(sync.next_step(State::new(&mut weights)).await.unwrap(), 0);
    });
}

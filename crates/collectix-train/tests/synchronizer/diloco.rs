//! Streaming DiLoCo, beside the same method worked out on one thread.

use std::iter::zip;
use std::path::Path;
use std::time::Duration;

use collectix::Builder;
use collectix_sim::{Fault, Simulation, compute, inject, now};
use collectix_train::{DiLoCo, Error, Options, State, Wire};
use tempfile::tempdir;

use crate::job::with_newcomers;
use crate::toy::{self, LENGTHS, MOMENTUM, Toy, Weights, assert_close, assert_identical};
use crate::{on_ranks, start};

impl Toy {
    /// Each rank learns from a sample of its own.
    async fn train_apart_to(&mut self, steps: usize) {
        for step in self.next_step().await.unwrap()..steps {
            self.step(&[7 * step + self.sync.group().rank()]).await.unwrap();
            assert_eq!(self.next_step().await.unwrap(), step + 1);
        }
    }

    async fn into_average(mut self) -> Weights {
        self.sync.average_weights(State::new(&mut self.weights)).await.unwrap();
        self.weights
    }
}

/// The ranks' weights after some steps with a period of 6. `fragments` lists the parameters of each.
fn by_hand(
    ranks: usize,
    steps: usize,
    fragments: &[&[usize]],
    delay: usize,
    local_share: f32,
) -> Vec<Weights> {
    let (mut shared, mut own) = (toy::initial(0), vec![toy::initial(0); ranks]);
    let zeros = LENGTHS.map(|len| vec![0.0; len]);
    let (mut momentum, mut velocities) = (zeros.clone(), vec![zeros; ranks]);
    let interval = 6 / fragments.len();
    let leaving_at = |step: usize| match step > 0 && step.is_multiple_of(interval) {
        true => fragments[(step / interval - 1) % fragments.len()],
        false => &[],
    };
    let elements = |step| leaving_at(step).iter().flat_map(|&p| (0..LENGTHS[p]).map(move |index| (p, index)));
    for step in 1..=steps {
        for (rank, (weights, velocities)) in zip(&mut own, &mut velocities).enumerate() {
            for (parameter, (weights, velocity)) in zip(weights, velocities).enumerate() {
                let gradient = toy::gradient(parameter, weights, &[7 * (step - 1) + rank]);
                toy::update(weights, velocity, &gradient, MOMENTUM);
            }
        }
        let mix = |own: &mut [Weights], shared: &Weights| {
            for (p, index) in elements(step.saturating_sub(delay)) {
                for weight in own.iter_mut().map(|weights| &mut weights[p][index]) {
                    *weight = local_share * *weight + (1.0 - local_share) * shared[p][index];
                }
            }
        };
        if delay > 0 {
            mix(&mut own, &shared);
        }
        for (p, index) in elements(step) {
            let gradient = shared[p][index] - own.iter().map(|it| it[p][index]).sum::<f32>() / ranks as f32;
            momentum[p][index] = 0.8 * momentum[p][index] + gradient;
            shared[p][index] -= 0.6 * (gradient + 0.8 * momentum[p][index]);
        }
        if delay == 0 {
            mix(&mut own, &shared);
        }
    }
    own
}

fn settings() -> DiLoCo {
    DiLoCo::every(6).fragments(2).outer_optimizer(0.6, 0.8)
}

#[test]
fn the_weights_follow_the_method_and_end_as_their_mean() {
    let (whole, halves): (&[&[usize]], &[&[usize]]) = (&[&[0, 1, 2, 3, 4]], &[&[0, 1, 2, 3], &[4]]);
    for (fragments, delay, local_share) in
        [(whole, 0, 0.0), (whole, 6, 0.5), (halves, 1, 0.5), (halves, 3, 0.25)]
    {
        let diloco = settings().fragments(fragments.len()).delay(delay).local_share(local_share);
        let expected = by_hand(3, 24, fragments, delay, local_share);
        let averages = on_ranks(3, async |group| {
            let mut toy = Toy::start(&group, Options::new().diloco(diloco), MOMENTUM).await.unwrap();
            toy.train_apart_to(24).await;
            assert_close(&toy.weights, &expected[group.rank()], 1e-5);
            toy.into_average().await
        });
        assert_identical(&averages);
        if delay == 0 {
            assert_close(&averages[0], &expected[0], 1e-5);
        }
    }
    on_ranks(2, async |group| {
        let mut toy = Toy::start(&group, Options::new().diloco(settings().delay(1)), MOMENTUM).await.unwrap();
        toy.train_apart_to(8).await;
        let mean = group.all_reduce_coalesced(toy.weights.clone(), collectix::ReduceOp::Avg).await.unwrap();
        assert_close(&toy.into_average().await, &mean, 1e-5);
    });
}

#[test]
fn the_exchange_runs_behind_the_computation() {
    let step_time = Duration::from_millis(20);
    let time_with = |delay: usize| {
        let network = "preset = 'gigabit'\nnetwork.bandwidth = '50 Mbit/s'".parse().unwrap();
        let report = Simulation::new(2).network(network).run(async |group| {
            let options = Options::new().diloco(DiLoCo::every(20).delay(delay)).survive(true);
            let (mut sync, mut weights) =
                (start(&group, &[100_000; 4], options).await, vec![vec![0_f32; 100_000]; 4]);
            group.barrier().await.unwrap();
            let began = now();
            while sync.next_step(State::new(&mut weights)).await.unwrap() < 40 {
                compute(step_time).await;
                sync.finish().await.unwrap();
            }
            now() - began
        });
        report.unwrap().into_results()[0].unwrap().div_duration_f64(40 * step_time)
    };
    assert!(time_with(5) < 1.01 && time_with(0) > 1.5);
}

fn run(folder: &Path, ranks: usize, options: &Options, steps: usize) -> Vec<Weights> {
    on_ranks(ranks, async |group| {
        let mut toy = Toy::start(&group, options.clone().checkpoints(folder, 4), MOMENTUM).await.unwrap();
        toy.train_apart_to(steps).await;
        toy.save().await.unwrap();
        toy.weights
    })
}

#[test]
fn a_run_that_is_resumed_at_any_step_has_the_same_bits_on_each_rank() {
    let options = Options::new().diloco(settings().delay(2)).wire(Wire::Int4);
    let unbroken = run(tempdir().unwrap().path(), 3, &options, 20);
    assert_ne!(unbroken[0], unbroken[1]);
    for first in 0..10 {
        let folder = tempdir().unwrap();
        run(folder.path(), 3, &options, first);
        zip(&unbroken, &run(folder.path(), 3, &options, 20))
            .for_each(|(one, other)| assert_identical([one, other]));
    }
}

#[test]
fn rank_files_of_another_run_are_not_loaded() {
    let (options, [stale, clean]) = (Options::new().diloco(settings()), [(); 2].map(|()| tempdir().unwrap()));
    run(stale.path(), 3, &options, 7);
    for file in std::fs::read_dir(&stale).unwrap().map(|entry| entry.unwrap()) {
        if !file.file_name().to_string_lossy().contains(".rank-") {
            std::fs::remove_file(file.path()).unwrap();
        }
    }
    let [after_stale, after_clean] = [stale, clean].map(|folder| {
        run(folder.path(), 2, &options, 7);
        run(folder.path(), 3, &options, 8)
    });
    assert_eq!(after_stale, after_clean);
}

#[test]
fn every_rank_is_told_of_a_rank_file_that_is_damaged() {
    let (options, folder) = (Options::new().diloco(settings()).elastic(..), tempdir().unwrap());
    run(folder.path(), 3, &options, 7);
    std::fs::write(folder.path().join("step-0000000007.rank-1-of-3.safetensors"), "torn").unwrap();
    on_ranks(3, async |group| {
        let mut toy =
            Toy::start(&group, options.clone().checkpoints(folder.path(), 100), MOMENTUM).await.unwrap();
        let error = toy.next_step().await.unwrap_err();
        assert!(
            matches!(error, Error::Checkpoint { rank: 1, .. }) && error.to_string().contains("truncated"),
            "{error}"
        );
    });
}

#[test]
fn a_checkpoint_loads_at_another_size_and_with_or_without_diloco() {
    let (folder, diloco) = (tempdir().unwrap(), Options::new().diloco(settings()));
    let mut steps = 0;
    for (ranks, options) in
        [(2, Options::new()), (3, diloco.clone()), (4, diloco), (4, Options::new().wire(Wire::Int8))]
    {
        let before = run(folder.path(), 1, &options, steps).remove(0);
        assert!(run(folder.path(), ranks, &options, steps).iter().all(|weights| *weights == before));
        steps += 7;
        assert_ne!(run(folder.path(), ranks, &options, steps)[0], before);
    }
}

#[test]
fn after_crashes_at_any_moment_the_survivors_end_with_the_same_weights() {
    for seed in 0..48 {
        let (wire, victim) = ([Wire::F32, Wire::Int8, Wire::Bf16][seed % 3], seed % 4);
        let options = Options::new().diloco(settings().delay(seed % 4)).wire(wire).elastic(..);
        let network = "ranks_per_host = 1\nnetwork.connect = 0".parse().unwrap();
        let report = Simulation::new(4).seed(seed as u64).network(network).run(async |group| {
            let mut toy = Toy::start(&group, options.clone(), MOMENTUM).await.unwrap();
            if !group.is_newcomer() && group.rank() == victim {
                let crash = Fault::crash(victim).within(Duration::from_micros(500)..Duration::from_millis(3));
                inject(if seed % 2 == 0 { crash.lasting(Duration::from_micros(100)) } else { crash }).await;
            }
            while toy.next_step().await.unwrap() < 60 {
                compute(Duration::from_micros(100)).await;
                if toy.step(&[group.rank()]).await.unwrap().completed() % 5 == 0 {
                    toy.sync.mean([0.0], 1).await.unwrap();
                }
            }
            toy.into_average().await
        });
        let ends = Vec::from_iter(report.unwrap().into_results().into_iter().flatten());
        assert_eq!(ends.len(), if seed % 2 == 0 { 4 } else { 3 }, "seed {seed}");
        assert_identical(&ends);
    }
}

#[test]
fn a_newcomer_gets_the_shared_weights_and_the_outer_momentum() {
    let ends = with_newcomers(&Builder::new(), [2, 1], async |arrival| {
        let options = Options::new().diloco(settings().fragments(1).delay(0).local_share(0.0)).elastic(..);
        let mut toy = Toy::start(&arrival.join().await, options, MOMENTUM).await.unwrap();
        let mut step = toy.next_step().await.unwrap();
        while toy.sync.group().size() < 3 {
            toy.step(&[step]).await.unwrap();
            step = toy.next_step().await.unwrap();
            if step == 13 {
                arrival.invite();
            }
        }
        toy.train_apart_to(step.next_multiple_of(6) + 12).await;
        toy.weights
    });
    assert_identical(&ends);
}

#[test]
fn misuse_is_refused() {
    on_ranks(1, async |group| {
        let with = |diloco| Options::new().diloco(diloco);
        let cases = [
            (with(DiLoCo::every(0)), "the period of diloco is 0"),
            (with(DiLoCo::every(3).fragments(4)), "4 fragments, and must have from 1 to 3"),
            (with(DiLoCo::every(8).delay(3)), "the next fragment leaves after 2 steps"),
            (with(settings().outer_optimizer(f32::NAN, 0.5)), "outer learning rate is NaN"),
            (with(settings().outer_optimizer(0.5, 1.0)), "outer momentum is 1"),
            (with(settings().local_share(1.0)), "local_share is 1"),
            (with(settings()).sharded(true), "cannot go with sharded"),
        ];
        for (options, reason) in cases {
            let error = Toy::start(&group, options, 0.0).await.err().unwrap();
            assert!(error.to_string().contains(reason), "{error}");
        }
        let mut toy = Toy::start(&group, with(settings()), 0.0).await.unwrap();
        toy.next_step().await.unwrap();
        toy.step(&[0]).await.unwrap();
        assert!(
            toy.step(&[0]).await.unwrap_err().to_string().ends_with("every step starts with `next_step`")
        );
    });
    on_ranks(2, async |group| {
        let error =
            Toy::start(&group, Options::new().diloco(settings().delay(group.rank())), 0.0).await.err();
        assert!(matches!(error, Some(Error::Mismatch { rank: 1, .. })));
    });
}

//! With a second copy, a death loses nothing of a sharded optimiser's state.

use std::time::Duration;

use collectix_sim::{Fault, Simulation, inject};
use collectix_train::Options;

use crate::on_ranks;
use crate::toy::{self, LENGTHS, MOMENTUM, Toy, assert_close, assert_identical};

fn options() -> Options {
    Options::new().sharded(true).survive(true).second_copy(true)
}

/// How many of these ranks have optimiser state for each weight.
fn holders<'a>(toys: impl IntoIterator<Item = &'a Toy>) -> Vec<usize> {
    let mut holders = LENGTHS.map(|len| vec![0; len]);
    for piece in toys.into_iter().flat_map(|toy| toy.velocities.keys()) {
        holders[piece.parameter()][piece.range()].iter_mut().for_each(|holders| *holders += 1);
    }
    holders.concat()
}

#[test]
fn each_weight_has_a_holder_in_both_halves_of_the_group() {
    for ranks in [2, 4, 8] {
        let toys = on_ranks(ranks, async |group| {
            let mut toy = Toy::start(&group, options().clip_norm(1e9), MOMENTUM).await.unwrap();
            toy.train_to(2).await.unwrap();
            toy
        });
        assert!(toys.chunks(ranks / 2).flat_map(holders).all(|holders| holders == 1));
        assert_close(&toys[0].weights, &toy::alone_to(2), 1e-6);
    }
}

#[test]
fn crashes_at_any_moment_lose_no_update() {
    const STEPS: usize = 8;
    for seed in 0..150 {
        // They share a part at first. The second has had time to pass its copy on when it crashes.
        let victims = [seed % 6, (seed + 3) % 6];
        let network = "ranks_per_host = 1\nnetwork.connect = 0".parse().unwrap();
        let report = Simulation::new(6).seed(seed as u64).network(network).run(async |group| {
            let mut toy = Toy::start(&group, options(), MOMENTUM).await.unwrap();
            let (mut samples, mut is_doomed) = (Vec::new(), false);
            for step in 0..STEPS {
                toy.next_step().await.unwrap();
                let lost = 6 - toy.sync.group().size();
                if victims.get(lost) == Some(&group.rank()) && !std::mem::replace(&mut is_doomed, true) {
                    inject(Fault::crash(group.rank()).within(Duration::ZERO..Duration::from_millis(1))).await;
                }
                samples.push(toy.step(&[6 * step + group.rank()]).await.unwrap().samples() as usize);
            }
            (samples, toy.weights)
        });
        let ends = Vec::from_iter(report.unwrap().into_results().into_iter().flatten());
        assert_eq!(ends.len(), 4, "seed {seed}");
        assert_identical(ends.iter().map(|(_, weights)| weights));
        let (samples, weights) = &ends[0];
        let took_part = |step: usize, rank| !victims[..6 - samples[step]].contains(&rank);
        let batch = |step| (0..6).filter(|&rank| took_part(step, rank)).map(|rank| 6 * step + rank).collect();
        assert_close(weights, &toy::alone((0..STEPS).map(batch), MOMENTUM), 2e-6);
    }
}

#[test]
fn a_part_whose_holders_die_together_starts_afresh_and_has_two_holders_again() {
    let toys = on_ranks(6, async |group| {
        let mut toy = Toy::start(&group, options(), MOMENTUM).await.unwrap();
        toy.train_to(2).await.unwrap();
        if group.rank() % 3 == 1 {
            return None;
        }
        toy.train_to(4).await.unwrap();
        Some(toy)
    });
    let toys = Vec::from_iter(toys.into_iter().flatten());
    assert_identical(toys.iter().map(|toy| &toy.weights));
    assert!(holders(&toys).iter().all(|&holders| holders == 2));
}

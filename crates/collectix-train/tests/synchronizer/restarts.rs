//! Simulated ranks crash and come back at any moment, the start and the transfer of the state included.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use collectix_sim::{Fault, Simulation, compute, inject, now};
use collectix_train::Options;

use crate::toy::{self, MOMENTUM, Toy, Weights, assert_close, assert_identical, each_sharding};

const RANKS: usize = 4;
const CRASHES: usize = 4;
/// A crash comes within this time of the start or of a join. That covers the transfer of the state, and a step or two.
const WINDOW: Duration = Duration::from_micros(1500);

/// How often the campaign has met its hardest cases.
#[derive(Default)]
struct Coverage {
    /// Newcomers that were admitted, and crashed before they had the state.
    unfinished_joins: Cell<isize>,
    /// Newcomers that got the state although another rank crashed during the transfer.
    disturbed_joins: Cell<usize>,
}

/// Returns the weights after each step. Every rank learns from the same sample, so who takes part changes only the rounding.
fn train(seed: u64, options: &Options, coverage: &Coverage) -> BTreeMap<usize, Weights> {
    let network = "ranks_per_host = 1\nnetwork.connect = 0".parse().unwrap();
    // Ranks 2 and 3 stay, and they never share a part of the optimiser's state while there is more than one part.
    let mut rng = fastrand::Rng::with_seed(seed);
    let crash = |_| Fault::crash(rng.usize(..2)).within(Duration::ZERO..WINDOW).lasting(WINDOW);
    let mut crashes = Vec::from_iter((0..CRASHES).map(crash));
    let simulation = Simulation::new(RANKS).seed(seed).network(network).fault(crashes.remove(0));
    let (crashes, calm_after, history) =
        (RefCell::new(crashes), Cell::new(WINDOW), RefCell::new(BTreeMap::new()));

    let report = simulation.time_limit(Duration::from_secs(60)).run(async |group| {
        // Each newcomer brings on the next crash, which may be its own.
        if let Some(crash) = group.is_newcomer().then(|| crashes.borrow_mut().pop()).flatten() {
            calm_after.set(now() + WINDOW);
            inject(crash).await;
        }
        let (joins, is_newcomer) = (&coverage.unfinished_joins, isize::from(group.is_newcomer()));
        let mut toy = Toy::start(&group, options.clone(), MOMENTUM).await.unwrap();
        // The founders agree on their weights, whichever of them is left to give them.
        toy.weights = toy::initial(if group.is_newcomer() { 9 } else { 0 });
        joins.set(joins.get() + is_newcomer);
        let mut step = toy.next_step().await.unwrap();
        joins.set(joins.get() - is_newcomer);
        let is_disturbed = group.is_newcomer() && toy.sync.group().size() < group.size();
        coverage.disturbed_joins.update(|joins| joins + usize::from(is_disturbed));
        loop {
            assert_eq!(toy.step(&[step]).await.unwrap().completed(), step as u64 + 1);
            assert_identical([
                &*history.borrow_mut().entry(step).or_insert(toy.weights.clone()),
                &toy.weights,
            ]);
            let [calm] = toy.sync.mean([f64::from(now() > calm_after.get())], 1).await.unwrap();
            if calm == 1.0 && toy.sync.group().size() == RANKS {
                return;
            }
            // Longer steps make the wait for a newcomer take fewer of them.
            compute(Duration::from_millis(100).mul_f64(calm.floor())).await;
            step = toy.next_step().await.unwrap();
        }
    });
    assert_eq!(report.unwrap().into_results(), [Some(()); RANKS], "seed {seed}");
    history.into_inner()
}

/// `SEEDS` sets how many are tried.
#[test]
fn every_step_is_made_once_with_the_same_bits_on_every_rank() {
    let coverage = Coverage::default();
    for seed in 0..std::env::var("SEEDS").map_or(45, |seeds| seeds.parse().unwrap()) {
        let (sharding, least) = (seed as usize % 3, [1, 3, 4][seed as usize / 3 % 3]);
        let history = train(seed, &each_sharding()[sharding].clone().elastic(least..=RANKS), &coverage);
        let (steps, weights) = (history.len(), history.last_key_value().unwrap().1);
        assert!(history.keys().copied().eq(0..steps), "seed {seed}");
        // Without a second copy, a death loses a part of a sharded optimiser's state.
        if sharding != 1 {
            assert_close(weights, &toy::alone((0..steps).map(|step| vec![step]), MOMENTUM), 1e-5);
        }
    }
    let Coverage { unfinished_joins, disturbed_joins } = coverage;
    println!("{} joins were cut short, and {} disturbed", unfinished_joins.get(), disturbed_joins.get());
    assert!(unfinished_joins.get() > 0 && disturbed_joins.get() > 0);
}

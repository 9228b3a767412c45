//! A test that finds a bug in a program's own recovery logic, and replays it by seed.
//!
//! ```sh
//! cargo run --example replay              # searches, and then shows that the mended loop holds
//! cargo run --example replay -- 17        # replays one seed, and writes its trace
//! ```

use std::error::Error;
use std::time::Duration;

use collectix::{Group, ReduceOp, Result};
use collectix_sim::{Fault, Report, Simulation, compute};

const RANKS: usize = 4;
const STEPS: u64 = 3;
const SEEDS: u64 = 500;

#[derive(Clone, Copy)]
enum Recovery {
    /// Repeats a step that failed here. The bug: it may have succeeded on another rank, which goes on.
    Hopeful,
    /// Repeats a step unless it succeeded everywhere.
    Agreed,
}

/// Returns the weight, which must end the same on every rank.
async fn train(mut group: Group, recovery: Recovery) -> Result<u64> {
    let (mut weight, mut step) = (0, 0);
    while step < STEPS {
        compute(Duration::from_micros(20)).await;
        let sum = group.all_reduce([step + 1], ReduceOp::Sum).await;
        let counts = match recovery {
            Recovery::Hopeful => sum.is_ok(),
            Recovery::Agreed => group.agree(sum.is_ok()).await?,
        };
        if counts {
            (weight, step) = (weight + sum?[0], step + 1);
        } else {
            group = group.shrink().await?;
        }
    }
    Ok(weight)
}

/// A cluster on which rank 2 crashes at a moment that the seed decides.
fn cluster(seed: u64) -> Result<Simulation, collectix_sim::Error> {
    let network = "ranks_per_host = 1\nnetwork.connect = 0".parse()?;
    let crash = Fault::crash(2).within(Duration::ZERO..Duration::from_micros(300));
    Ok(Simulation::new(RANKS).network(network).seed(seed).fault(crash))
}

fn weights(report: &Report<Result<u64>>) -> Vec<Option<u64>> {
    report.survivors().map(|(_, weight)| weight.as_ref().ok().copied()).collect()
}

/// The first seed after which the survivors differ, or one of them has failed.
fn search(recovery: Recovery) -> Result<Option<u64>, collectix_sim::Error> {
    for seed in 0..SEEDS {
        let weights = weights(&cluster(seed)?.run(|group| train(group, recovery))?);
        if weights.iter().any(|weight| weight.is_none() || *weight != weights[0]) {
            return Ok(Some(seed));
        }
    }
    Ok(None)
}

fn replay(seed: u64) -> Result<(), Box<dyn Error>> {
    let file = std::env::temp_dir().join(format!("collectix-replay-{seed}.json"));
    let report = cluster(seed)?.trace(&file).run(|group| train(group, Recovery::Hopeful))?;
    println!("seed {seed}, trace hash {:016x}", report.trace_hash());
    report.faults().iter().for_each(|strike| println!("  {strike}"));
    for (rank, result) in report.survivors() {
        match result {
            Ok(weight) => println!("  rank {rank} ends with weight {weight}"),
            Err(error) => println!("  rank {rank} fails: {error}"),
        }
    }
    println!("open {} in ui.perfetto.dev to see why", file.display());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(seed) = std::env::args().nth(1) {
        return replay(seed.parse().map_err(|_| format!("\"{seed}\" is not a seed"))?);
    }
    replay(search(Recovery::Hopeful)?.ok_or("no seed shows the bug")?)?;
    if let Some(seed) = search(Recovery::Agreed)? {
        return Err(format!("the mended loop fails with seed {seed}").into());
    }
    println!("with `agree`, the survivors end alike in all {SEEDS} seeds");
    Ok(())
}

#[test]
fn a_seed_shows_the_bug_every_time_and_agreeing_mends_it() {
    let seed = search(Recovery::Hopeful).unwrap().expect("some seed shows the bug");
    let run = || cluster(seed).unwrap().run(|group| train(group, Recovery::Hopeful)).unwrap();
    let (first, again) = (run(), run());
    assert_eq!((weights(&first), first.trace_hash()), (weights(&again), again.trace_hash()));
    assert_eq!(search(Recovery::Agreed).unwrap(), None);
}

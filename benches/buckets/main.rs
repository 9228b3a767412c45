//! How much of the gradients' exchange hides behind the backward pass. `scripts/bench-train overlap` starts
//! two of these, at the ends of a slow link.
//!
//! The model is a stack of dense layers, whose batch is sized so that the backward pass takes as long as a bare
//! all-reduce of the gradients. What a step takes beyond the framework's own backward pass is not hidden. That includes
//! the marks, packing the gradients, and giving their average back. The forward pass is not timed.

#[cfg(feature = "burn")]
mod burn;
#[cfg(feature = "candle")]
mod candle;
mod plain;

use std::error::Error;
use std::mem::take;
use std::process::ExitCode;
use std::time::Instant;

use collectix::{Builder, Group, ReduceOp, Transport};
use collectix_examples::report::say;

const LAYERS: usize = 32;
const WIDTH: usize = 1024;
const ROUNDS: usize = 5;
/// A backward pass that is much longer than the exchange would hide it too easily.
const MOST_IMBALANCE: f64 = 1.15;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// A stack of layers in one framework. Each pass calls `start` between its forward and its backward half.
trait Stack: Sized {
    /// The share of the exchange that must be hidden.
    const TARGET: f64;

    fn new(group: &Group) -> Outcome<Self>;

    /// A pass with nothing of collectix in it.
    fn alone(&mut self, batch: usize, start: impl FnOnce()) -> Outcome;

    /// A pass that ends with the average of the ranks' gradients.
    fn together(&mut self, batch: usize, start: impl FnOnce()) -> Outcome;
}

/// The milliseconds of a backward pass, of an exchange, and of both in a step.
#[derive(Clone, Copy)]
struct Round {
    backward: f64,
    exchange: f64,
    together: f64,
}

impl Round {
    fn hidden(&self) -> f64 {
        (self.backward + self.exchange - self.together) / self.exchange
    }
}

fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref().unwrap_or("plain") {
        "plain" => run::<plain::Layers>(),
        #[cfg(feature = "burn")]
        "burn" => run::<burn::Layers>(),
        #[cfg(feature = "candle")]
        "candle" => run::<candle::Layers>(),
        other => Err(format!("this build has no model {other:?}").into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("bench-train: {error}");
    ExitCode::FAILURE
}

fn run<S: Stack>() -> Outcome {
    let group = &Builder::new().transport(Transport::Tcp).dump_dir(None).init().wait()?;
    if group.size() != 2 {
        return Err("this needs two ranks, which scripts/bench-train starts".into());
    }
    let mut rounds = measure(group, &mut S::new(group)?)?;
    rounds.sort_by(|a, b| a.hidden().total_cmp(&b.hidden()));
    let median = rounds[ROUNDS / 2];
    say(
        group,
        format!("median: {:.1}% hidden, for a target of {}%", 100.0 * median.hidden(), 100.0 * S::TARGET),
    );
    if median.backward > MOST_IMBALANCE * median.exchange {
        return Err("the backward pass of that round was too long to count; are the cores busy?".into());
    }
    if median.hidden() < S::TARGET { Err("the target is missed".into()) } else { Ok(()) }
}

fn measure(group: &Group, stack: &mut impl Stack) -> Outcome<Vec<Round>> {
    let mut flat = vec![0.0_f32; LAYERS * (WIDTH + 1) * WIDTH];
    say(group, format!("{} MiB of gradients", size_of_val(&flat[..]) >> 20));
    let mut exchange = || {
        time(group, |start| {
            start();
            flat = group.all_reduce(take(&mut flat), ReduceOp::Sum).wait()?;
            Ok(())
        })
    };
    let resize =
        |batch: usize, took: f64, wanted: f64| (batch as f64 * wanted / took).round().max(1.0) as usize;

    // The first step touches the buffers, and learns the order in which the buckets are filled.
    let (mut batch, wanted) = (64, exchange()?);
    time(group, |start| stack.together(batch, start))?;
    for _ in 0..3 {
        batch = resize(batch, time(group, |start| stack.alone(batch, start))?, wanted);
    }

    say(group, "batch  backward  exchange  together  hidden");
    let mut rounds = Vec::new();
    // The machine's speed drifts, so each round has its own baseline, and sizes the next one's batch.
    for _ in 0..ROUNDS {
        let (exchange, together) = (exchange()?, time(group, |start| stack.together(batch, start))?);
        let backward = time(group, |start| stack.alone(batch, start))?;
        let round = Round { backward, exchange, together };
        let times = [backward, exchange, together].map(|time| format!("{time:>7.0} ms")).concat();
        say(group, format!("{batch:>5}{times}{:>7.1}%", 100.0 * round.hidden()));
        rounds.push(round);
        batch = resize(batch, backward, exchange);
    }
    Ok(rounds)
}

/// The milliseconds of the slower rank, from when `subject` calls the function that it is given.
fn time(group: &Group, subject: impl FnOnce(&mut dyn FnMut()) -> Outcome) -> Outcome<f64> {
    let mut started = None;
    subject(&mut || started = Some(group.barrier().wait().map(|()| Instant::now())))?;
    let elapsed = started.ok_or("the clock was not started")??.elapsed();
    Ok(group.all_reduce([elapsed.as_secs_f64() * 1e3], ReduceOp::Max).wait()?[0])
}

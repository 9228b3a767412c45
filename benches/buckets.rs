//! How much of the gradients' exchange hides behind the backward pass. `scripts/bench-train overlap` starts
//! two of these, at the ends of a slow link.
//!
//! The model is a stack of dense layers, whose batch is sized so that computing takes as long as a bare
//! all-reduce of the gradients. What a step takes beyond computing is not hidden, packing included.

use std::error::Error;
use std::hint::black_box;
use std::iter::zip;
use std::mem::take;
use std::process::ExitCode;
use std::time::Instant;

use collectix::{Builder, Group, ReduceOp, Transport};
use collectix_examples::layer::Dense;
use collectix_examples::report::say;
use collectix_train::{Options, Parameter, Synchronizer, block_on};
use fastrand::Rng;

const LAYERS: usize = 32;
const WIDTH: usize = 1024;
const ROUNDS: usize = 7;
const LEAST_HIDDEN: f64 = 0.8;
/// A computation that is much longer than the exchange would hide it too easily.
const MOST_IMBALANCE: f64 = 1.15;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Rig {
    group: Group,
    sync: Synchronizer,
    layers: Vec<Dense>,
    /// The input of each layer, from the last forward pass.
    inputs: Vec<Vec<f32>>,
    batch: usize,
    /// As long as all gradients together.
    flat: Vec<f32>,
}

/// What is counted as computing.
#[derive(Clone, Copy, PartialEq)]
enum Passes {
    Backward,
    /// The forward pass has no gradient to send, so at best the rest of the time is hidden.
    Both,
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("bench-train: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Outcome<ExitCode> {
    let group = Builder::new().transport(Transport::Tcp).dump_dir(None).init().wait()?;
    if group.size() != 2 {
        return Err("this needs two ranks, which scripts/bench-train starts".into());
    }
    let mut rig = Rig::new(&group)?;
    say(
        &group,
        format!("{} MiB of gradients; the median of {ROUNDS} rounds", size_of_val(&rig.flat[..]) >> 20),
    );
    say(&group, "computing               batch   alone  exchange alone  together  hidden");
    let mut is_met = true;
    for (passes, name) in [(Passes::Backward, "backward"), (Passes::Both, "forward and backward")] {
        let round @ [compute, exchange, together] = rig.measure(passes)?;
        let hidden = hidden(round);
        let times = format!("{compute:>5.0} ms  {exchange:>11.0} ms  {together:>5.0} ms");
        say(&group, format!("{name:<22}{:>7}{times}  {:>5.1}%", rig.batch, 100.0 * hidden));
        is_met &= passes == Passes::Both || (hidden >= LEAST_HIDDEN && compute <= MOST_IMBALANCE * exchange);
    }
    if !is_met {
        say(
            &group,
            format!("missed the target: {}% hidden by a backward pass as long", 100.0 * LEAST_HIDDEN),
        );
    }
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn hidden([compute, exchange, together]: [f64; 3]) -> f64 {
    (compute + exchange - together) / exchange
}

impl Rig {
    fn new(group: &Group) -> Outcome<Self> {
        let mut rng = Rng::with_seed(0);
        let mut layers = Vec::from_iter((0..LAYERS).map(|_| Dense::new(WIDTH, WIDTH, &mut rng)));
        let parameters = zip(0.., &mut layers).map(|(index, Dense { weights, .. })| {
            Parameter::new(format!("layer {index}"), &[weights.len()], weights)
        });
        let sync = block_on(Synchronizer::new(group, parameters, Options::new()))?;
        let flat = vec![0.0; layers.iter().map(|layer| layer.weights.len()).sum()];
        Ok(Self { group: group.clone(), sync, layers, inputs: Vec::new(), batch: 16, flat })
    }

    /// Returns the milliseconds of computing, of the exchange, and of both in a step, in the median round.
    fn measure(&mut self, passes: Passes) -> Outcome<[f64; 3]> {
        let exchange = self.time(Self::exchange)?;
        self.forward();
        for _ in 0..3 {
            self.compute_and_resize(passes, exchange)?;
        }
        self.step(passes)?;

        // The machine's speed drifts, so each round sizes the next one's batch, and has its own baseline.
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (exchange, together) = (self.time(Self::exchange)?, self.time(|rig| rig.step(passes))?);
            rounds.push([self.compute_and_resize(passes, exchange)?, exchange, together]);
        }
        rounds.sort_by(|a, b| hidden(*a).total_cmp(&hidden(*b)));
        Ok(rounds[ROUNDS / 2])
    }

    /// Returns how long computing takes, and sizes the batch so that it would take `wanted`.
    fn compute_and_resize(&mut self, passes: Passes, wanted: f64) -> Outcome<f64> {
        let compute = self.time(|rig| rig.compute(passes, |_, _, _| Ok(())))?;
        self.batch = (self.batch as f64 * wanted / compute).round().max(1.0) as usize;
        self.forward();
        Ok(compute)
    }

    /// The milliseconds of the slower rank.
    fn time(&mut self, subject: impl FnOnce(&mut Self) -> Outcome) -> Outcome<f64> {
        self.group.barrier().wait()?;
        let start = Instant::now();
        subject(self)?;
        Ok(self.group.all_reduce([start.elapsed().as_secs_f64() * 1e3], ReduceOp::Max).wait()?[0])
    }

    fn exchange(&mut self) -> Outcome {
        self.flat = self.group.all_reduce(take(&mut self.flat), ReduceOp::Sum).wait()?;
        Ok(())
    }

    fn step(&mut self, passes: Passes) -> Outcome {
        self.sync.begin(self.batch)?;
        self.compute(passes, |sync, layer, gradient| Ok(sync.push(layer, gradient)?))?;
        block_on(self.sync.finish())?;
        Ok(())
    }

    fn forward(&mut self) {
        let mut features = vec![1.0; self.batch * WIDTH];
        self.inputs.clear();
        for layer in &self.layers {
            let outputs = layer.forward(&features);
            self.inputs.push(std::mem::replace(&mut features, outputs));
        }
    }

    fn compute(
        &mut self,
        passes: Passes,
        ready: impl Fn(&mut Synchronizer, usize, &[f32]) -> Outcome,
    ) -> Outcome {
        if passes == Passes::Both {
            self.forward();
        }
        let mut d_output = vec![1.0; self.batch * WIDTH];
        for (index, (layer, input)) in zip(&self.layers, &self.inputs).enumerate().rev() {
            let gradient;
            (gradient, d_output) = layer.backward(input, &d_output);
            ready(&mut self.sync, index, black_box(&gradient))?;
        }
        Ok(())
    }
}

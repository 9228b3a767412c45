//! Compares many short all-reduces in flight with one all-reduce of the same bytes.
//!
//! Each rank makes all the calls, and then waits for each. A figure is the median of many rounds, in which the two forms
//! alternate. The exit status says whether the ratio is within the limit for the link.
//!
//! ```sh
//! cargo run --release -p collectix-benches --bin queued -- --transport shm
//! ```

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use collectix::launch::{self, Job};
use collectix::{Group, ReduceOp, Result, Work};

const ROUNDS: usize = 101;
const REPEATS_PER_ROUND: usize = 20;

#[derive(Parser)]
struct Args {
    /// shm or tcp
    #[arg(long, default_value = "shm")]
    transport: String,
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: usize,
    #[arg(long, default_value_t = 256)]
    calls: usize,
    /// The size of each short call
    #[arg(long, default_value_t = 1024)]
    bytes: usize,
}

/// Reduces each buffer in a call of its own, several times over. Returns the slowest rank's microseconds for one time.
fn time(group: &Group, buffers: &mut Vec<Vec<f32>>) -> Result<f64> {
    group.barrier().wait()?;
    let started = Instant::now();
    for _ in 0..REPEATS_PER_ROUND {
        let works: Vec<_> = buffers.drain(..).map(|buffer| group.all_reduce(buffer, ReduceOp::Avg)).collect();
        *buffers = works.into_iter().map(Work::wait).collect::<Result<_>>()?;
    }
    let micros = started.elapsed().as_secs_f64() * 1e6 / REPEATS_PER_ROUND as f64;
    Ok(group.all_reduce([micros], ReduceOp::Max).wait()?[0])
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args = Args::parse();
    if !launch::is_rank() {
        Job::this_program(args.ranks)
            .env("COLLECTIX_TRANSPORT", &args.transport)
            .prefix_output(false)
            .run()?;
        return Ok(ExitCode::SUCCESS);
    }
    let group = collectix::init().wait()?;
    let (own, len) = (2.0 * group.rank() as f32, args.bytes / size_of::<f32>());
    let mut forms = [vec![vec![own; len]; args.calls], vec![vec![own; len * args.calls]]];
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (buffers, samples) in forms.iter_mut().zip(&mut samples) {
            samples.push(time(&group, buffers)?);
        }
    }
    let mean = (group.size() - 1) as f32;
    assert!(forms.iter().flatten().flatten().all(|&element| element == mean), "a result is wrong");

    let [many, one] = samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    });
    let limit = if args.transport == "tcp" { 2.0 } else { 3.0 };
    if group.rank() > 0 {
        return Ok(ExitCode::SUCCESS);
    }
    let (calls, ratio) = (args.calls, many / one);
    println!("{calls} calls: {many:.1} µs, one call: {one:.1} µs, ratio {ratio:.2} (limit {limit})");
    Ok(if ratio <= limit { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

//! The smallest job, for trying a launcher or a network: the ranks meet, and add up their numbers.
//!
//! ```text
//! cargo build --release --example hello
//! srun -n 8 target/release/examples/hello --all-pairs
//! ```

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use collectix::{Algorithm, ReduceOp, Result};

/// Meet the other ranks, and add up their numbers.
#[derive(Parser)]
struct Args {
    /// Also send a message between every two ranks, which tries every route
    #[arg(long)]
    all_pairs: bool,
    /// Keep the job alive until this file exists
    #[arg(long, value_name = "FILE")]
    until: Option<PathBuf>,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("hello: {error}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let group = collectix::init().wait()?;
    let (rank, size) = (group.rank(), group.size());
    let [sum] = group.all_reduce([rank], ReduceOp::Sum).wait()?;
    if args.all_pairs {
        let greeting = |rank| format!("hello from {rank:6}").into_bytes();
        let heard = group.with_algorithm(Algorithm::Direct).all_gather(greeting(rank)).wait()?;
        assert_eq!(heard, Vec::from_iter((0..size).flat_map(greeting)));
    }
    println!("rank {rank} of {size} is process {}, and the ranks add up to {sum}", std::process::id());

    while let Some(file) = &args.until
        && group.all_reduce([file.exists()], ReduceOp::Max).wait()? == [false]
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

//! One job that runs a checked mix of calls for a long time, and fails if its memory, descriptors or threads grow.
//!
//! Four processes take part. Rank 3 insists on TCP, so the job uses both shared memory and sockets. It needs Linux.

mod mix;
mod usage;

use std::time::{Duration, Instant};

use clap::Parser;
use collectix::launch::{self, Job};
use collectix::{Builder, Transport};

use self::mix::Mix;
use self::usage::Usage;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const RANKS: usize = 4;
/// How many times each rank's usage is sampled.
const SAMPLES: u32 = 40;

#[derive(Parser)]
struct Args {
    /// How long to run
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Decides the calls and their sizes
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Outcome {
    let args = Args::parse();
    if !launch::is_rank() {
        // With a fixed threshold, glibc returns each large buffer to the system. What stays resident is then in use.
        return Ok(Job::this_program(RANKS)
            .env("MALLOC_MMAP_THRESHOLD_", "131072")
            .prefix_output(false)
            .run()?);
    }
    let transport = if std::env::var("RANK")? == "3" { Transport::Tcp } else { Transport::Auto };
    let world = Builder::new().transport(transport).timeout(Duration::from_secs(60)).init().wait()?;
    let (mut mix, started) = (Mix::new(world.clone(), args.seed), Instant::now());
    let mut history = vec![Vec::new(); RANKS];
    for sample in 1..=SAMPLES {
        let until = Duration::from_secs(args.seconds.into()) * sample / SAMPLES;
        // Rank 0's clock decides for all.
        while world.broadcast([started.elapsed() < until], 0).wait()? == [true] {
            mix.run_round()?;
        }
        let usages = Usage::of_all_ranks(&world)?;
        if world.rank() == 0 && sample % 4 == 0 {
            let cells: Vec<String> = usages.iter().map(Usage::to_string).collect();
            println!("{:5} s {:8} rounds | {}", started.elapsed().as_secs(), mix.rounds, cells.join(" | "));
        }
        history.iter_mut().zip(usages).for_each(|(samples, usage)| samples.push(usage));
    }
    if world.rank() == 0 {
        for (rank, samples) in history.iter().enumerate() {
            usage::check_flat(samples).map_err(|why| format!("rank {rank}: {why}"))?;
        }
        println!("{} rounds gave the right results, with flat memory, descriptors and threads", mix.rounds);
    }
    Ok(())
}

//! Trains on through a `kill -9` of any rank, and ends with the same weights on all that are left.
//!
//! ```text
//! cargo run --release --example survive                # prints the pids: kill any of them
//! cargo run --release --example survive -- --kill 0 --at-step 500
//! ```
//!
//! All it takes is `Options::survive`. The launcher still reports the first death in its exit code.

use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::{self, Command, ExitCode};

use clap::Parser;
use collectix::launch::{self, Job};
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::report::{Progress, check_identical, say};
use collectix_examples::trainer::Trainer;
use collectix_train::Options;

const BATCH: usize = 128;

/// Train a language model on several processes, and go on when some are killed.
#[derive(Parser)]
#[command(name = "survive")]
struct Args {
    /// How many ranks to start. Ignored under a launcher, which has started them
    #[arg(short = 'n', long, value_name = "N", default_value = "4")]
    ranks: NonZeroUsize,
    /// How many steps to take
    #[arg(long, value_name = "N", default_value = "5000")]
    steps: NonZeroUsize,
    /// Have this rank kill itself
    #[arg(long, value_name = "RANK")]
    kill: Option<usize>,
    /// The step at which it does so
    #[arg(long, value_name = "N", default_value = "1", requires = "kill")]
    at_step: NonZeroUsize,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("survive: {error}");
    error.downcast_ref::<launch::Failure>().map_or(ExitCode::FAILURE, |failure| failure.exit_code().into())
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    if launch::is_rank() {
        return train(args);
    }
    if let Some(rank) = args.kill.filter(|&rank| rank >= args.ranks.get()) {
        return Err(format!("there is no rank {rank} among {} to kill", args.ranks).into());
    }
    Ok(Job::this_program(args.ranks.get()).keep_going(true).run()?)
}

#[tokio::main(flavor = "current_thread")]
async fn train(args: &Args) -> Result<(), Box<dyn Error>> {
    let group = collectix::init().await?;
    let (me, corpus) = (group.rank(), Corpus::built_in());
    let _ = writeln!(io::stdout(), "pid {}", process::id());

    let model = Model::new(corpus.alphabet().len(), me as u64);
    let mut trainer = Trainer::start(&group, model, &corpus, BATCH, Options::new().survive(true)).await?;

    let mut progress = Progress::new(args.steps.get());
    for number in 1..=args.steps.get() {
        if args.kill == Some(me) && number == args.at_step.get() {
            kill_this_process();
        }
        let size = trainer.group().size();
        let (step, loss) = trainer.step().await?;
        let group = trainer.group();
        if group.size() < size {
            let left: Vec<_> = (0..group.size()).flat_map(|rank| group.world_rank(rank)).collect();
            say(group, format!("going on from step {number} with ranks {left:?}"));
        }
        progress.advance(group, step, loss);
    }
    check_identical(trainer.group(), trainer.model().layers().flatten()).await
}

fn kill_this_process() -> ! {
    let _ = Command::new("sh").args(["-c", &format!("kill -9 {}", process::id())]).status();
    // On a system with no shell, this ends the process just as suddenly.
    process::abort()
}

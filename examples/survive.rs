//! Trains on through a `kill -9` of any rank, and ends with the same weights on all that are left.
//!
//! ```text
//! cargo run --release --example survive                # prints the pids: kill any of them
//! cargo run --release --example survive -- --kill 0 --at-step 500
//! ```
//!
//! The recovery is in `src/recovery.rs`. The launcher still reports the first death in its exit code.

use std::error::Error;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::process::{self, Command, ExitCode};

use clap::Parser;
use collectix::Group;
use collectix::launch::{self, Job};
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::recovery::persist;
use collectix_examples::trainer::{Trainer, diverged_ranks};

const REPORTS: u32 = 10;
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
    steps: NonZeroU32,
    /// Have this rank kill itself
    #[arg(long, value_name = "RANK")]
    kill: Option<usize>,
    /// The step at which it does so
    #[arg(long, value_name = "N", default_value = "1", requires = "kill")]
    at_step: NonZeroU32,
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
    let mut group = collectix::init().await?;
    let (me, corpus) = (group.rank(), Corpus::built_in());
    let _ = writeln!(io::stdout(), "pid {}", process::id());

    let model = Model::new(corpus.alphabet().len(), me as u64);
    let mut trainer =
        persist(&mut group, async |group| Trainer::start(group, model.clone(), BATCH).await).await?;

    let steps = args.steps.get();
    for step in 1..=steps {
        if args.kill == Some(me) && step == args.at_step.get() {
            kill_this_process();
        }
        let size = group.size();
        let loss;
        // On a copy, because a step that succeeds here may fail elsewhere and have to be taken again.
        (loss, trainer) = persist(&mut group, async |group| {
            let mut next = trainer.clone();
            let loss = next.step(group, &corpus).await.inspect_err(|error| say(group, error.to_string()))?;
            Ok((loss, next))
        })
        .await?;
        if group.size() < size {
            let left: Vec<_> = (0..group.size()).flat_map(|rank| group.world_rank(rank)).collect();
            say(&group, format!("going on with ranks {left:?}"));
        }
        if step == 1 || step == steps || step % steps.div_ceil(REPORTS) == 0 {
            say(&group, format!("step {step:>5}  loss {loss:.3}"));
        }
    }

    let diverged = persist(&mut group, async |group| diverged_ranks(group, trainer.model()).await).await?;
    if !diverged.is_empty() {
        return Err("the ranks have different weights".into());
    }
    say(&group, format!("all {} remaining ranks have bitwise identical weights", group.size()));
    Ok(())
}

/// The first rank of the present group speaks for all.
fn say(group: &Group, line: String) {
    if group.rank() == 0 {
        // A reader that has left, such as `head`, is no reason to fail the other ranks.
        let _ = writeln!(io::stdout(), "{line}");
    }
}

fn kill_this_process() -> ! {
    let _ = Command::new("sh").args(["-c", &format!("kill -9 {}", process::id())]).status();
    // Where there is no shell, this is as sudden.
    process::abort()
}

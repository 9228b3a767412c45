//! Trains while ranks are killed and replaced, and resumes from a checkpoint if all of them are.
//!
//! ```text
//! cargo build --release --example elastic
//! collectix run -n 4 --max-restarts 100 -- target/release/examples/elastic --checkpoints run1
//! ```
//!
//! Each rank prints its pid: kill any of them. The launcher starts a replacement, which runs this same program and gets the
//! weights, the optimiser's state and the step from the others. The training loop is in `src/trainer.rs`.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{self, ExitCode};
use std::time::SystemTime;

use clap::Parser;
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::report::{Progress, say};
use collectix_examples::trainer::Trainer;
use collectix_train::Options;

/// Train a language model on ranks that come and go. Start it with `collectix run --max-restarts N`.
#[derive(Parser)]
#[command(name = "elastic")]
pub struct Args {
    /// The step at which the job ends
    #[arg(long, value_name = "N", default_value = "5000")]
    steps: NonZeroUsize,
    /// With fewer ranks than this, wait for newcomers
    #[arg(long, value_name = "N", default_value = "1")]
    least: NonZeroUsize,
    /// With this many ranks, admit no more [default: no limit]
    #[arg(long, value_name = "N")]
    most: Option<NonZeroUsize>,
    /// How many examples all ranks together learn from in a step
    #[arg(long, value_name = "N", default_value = "128")]
    batch: NonZeroUsize,
    /// Resume from this folder, and write checkpoints to it
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// How many steps lie between two checkpoints
    #[arg(long, value_name = "N", default_value = "100", requires = "checkpoints")]
    every: NonZeroUsize,
    /// Divide the optimiser's state among the ranks, with a second copy of each part
    #[arg(long)]
    sharded: bool,
    /// Have every rank print each step that it commits, as `step N size RANKS time MILLISECONDS hash HEX`
    #[arg(long)]
    log_steps: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = train(&Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("elastic: {error}");
    ExitCode::FAILURE
}

/// One rank's whole program, which returns a hash of its weights. `extra/simulated.rs` runs it in the simulator too.
pub async fn train(args: &Args) -> Result<u64, Box<dyn Error>> {
    // The running ranks wait for a newcomer from the moment that it has joined, so all slow work comes first.
    let corpus = Corpus::built_in();
    let model = Model::new(corpus.alphabet().len(), 0);
    let sizes = args.least.get()..=args.most.map_or(usize::MAX, NonZeroUsize::get);
    let mut options = Options::new().elastic(sizes).sharded(args.sharded).second_copy(args.sharded);
    if let Some(folder) = &args.checkpoints {
        options = options.checkpoints(folder, args.every.get());
    }
    print(format!("pid {}", process::id()));

    let group = collectix::init().await?;
    let mut trainer = Trainer::start(&group, model, &corpus, args.batch.get(), options).await?;
    let mut progress = Progress::new(args.steps.get());
    while trainer.next_step().await? < args.steps.get() {
        let (step, loss) = trainer.step().await?;
        if args.log_steps {
            let (size, time) = (trainer.group().size(), SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
            print(format!(
                "step {} size {size} time {time} hash {:016x}",
                step.completed(),
                hash(trainer.model())
            ));
        } else {
            progress.advance(trainer.group(), step, loss);
        }
    }

    if args.checkpoints.is_some() {
        trainer.save().await?;
    }
    say(trainer.group(), format!("the job ends with {} ranks", trainer.group().size()));
    print(format!("the weights have the hash {:016x}", hash(trainer.model())));
    Ok(hash(trainer.model()))
}

/// Writes a line at once, so that the lines of ranks that share an output do not mix.
fn print(line: String) {
    let _ = io::stdout().write_all((line + "\n").as_bytes());
}

fn hash(model: &Model) -> u64 {
    let mut hasher = DefaultHasher::new();
    for layer in model.layers() {
        hasher.write(Vec::from_iter(layer.iter().map(|weight| weight.to_le_bytes())).as_flattened());
    }
    hasher.finish()
}

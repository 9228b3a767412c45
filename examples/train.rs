//! Trains a character-level language model on several processes.
//!
//! ```text
//! cargo run --release --example train
//! cargo run --release --example train -- --ranks 4 book.txt
//! collectix run -n 4 -- target/release/examples/train book.txt
//! ```
//!
//! This file starts the ranks and reports. The training loop is in `src/trainer.rs`.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use collectix::launch::{self, Job};
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::report::{Progress, check_identical, say};
use collectix_examples::trainer::Trainer;
use collectix_train::Options;

const SAMPLE_LEN: usize = 240;

/// Train a character-level language model on several processes.
#[derive(Parser)]
#[command(name = "train")]
struct Args {
    /// The UTF-8 text to learn from [default: a built-in story]
    text: Option<PathBuf>,
    /// How many ranks to start. Ignored under a launcher, which has started them
    #[arg(short = 'n', long, value_name = "N", default_value = "2")]
    ranks: NonZeroUsize,
    /// How many examples all ranks together learn from in a step
    #[arg(long, value_name = "N", default_value = "128")]
    batch: NonZeroUsize,
    /// How many steps to take
    #[arg(long, value_name = "N", default_value = "1500")]
    steps: NonZeroUsize,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("train: {error}");
    error.downcast_ref::<launch::Failure>().map_or(ExitCode::FAILURE, |failure| failure.exit_code().into())
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    // The launcher reads the text too, so that a bad file is one error and not one from every rank.
    let corpus = match &args.text {
        Some(path) => Corpus::read(path).map_err(|error| format!("{}: {error}", path.display()))?,
        None => Corpus::built_in(),
    };
    if launch::is_rank() {
        return train(args, &corpus);
    }
    drop(corpus);
    Ok(Job::this_program(args.ranks.get()).run()?)
}

#[tokio::main(flavor = "current_thread")]
async fn train(args: &Args, corpus: &Corpus) -> Result<(), Box<dyn Error>> {
    let group = collectix::init().await?;

    // Each rank draws different weights, and rank 0's replace the rest.
    let model = Model::new(corpus.alphabet().len(), group.rank() as u64);
    let weights = model.layers().flatten().count();
    let mut trainer = Trainer::start(&group, model, corpus, args.batch.get(), Options::new()).await?;
    let (characters, ranks) = (corpus.tokens().len(), group.size());
    say(
        &group,
        format!("{weights} weights, {characters} characters, batch {}, world size {ranks}", args.batch),
    );

    let mut progress = Progress::new(args.steps.get());
    for _ in 0..args.steps.get() {
        let (step, loss) = trainer.step().await?;
        progress.advance(&group, step, loss);
    }

    let sample = trainer.model().sample(corpus.example(0).context, SAMPLE_LEN, 0);
    say(&group, format!("\n{}\n", corpus.decode(&sample)));
    check_identical(&group, trainer.model().layers().flatten()).await
}

//! What the candle and the burn transformer share: the command line, the batches and the ending.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use collectix::Group;
use collectix_sim::Simulation;
use collectix_train::{Options, Sampler, block_on};
use fastrand::Rng;

use crate::corpus::{Corpus, Token};
use crate::model::draw;
use crate::report::{Progress, check_identical, say};

/// How many attention heads a layer has.
pub const HEADS: usize = 4;
/// AdamW's step size.
pub const LEARNING_RATE: f64 = 3e-3;
/// Well above the rounding error of a gradient, which AdamW would otherwise scale up to a whole step.
pub const EPSILON: f64 = 1e-6;
const STEPS_PER_CHECKPOINT: usize = 100;

/// The result of anything in an example.
pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Train a character-level transformer on a text: alone, under `collectix run`, or on simulated ranks.
#[derive(Parser)]
struct Args {
    /// The UTF-8 text to learn from
    text: PathBuf,
    /// How many steps to take
    #[arg(long, value_name = "N", default_value = "300")]
    steps: NonZeroUsize,
    /// How many passages all ranks together learn from in a step
    #[arg(long, value_name = "N", default_value = "32")]
    batch: NonZeroUsize,
    /// How many characters a passage has
    #[arg(long, value_name = "N", default_value = "32")]
    context: NonZeroUsize,
    /// How many features a character has, as a multiple of 4
    #[arg(long, value_name = "N", default_value = "64")]
    width: NonZeroUsize,
    /// How many layers the model has
    #[arg(long, value_name = "N", default_value = "2")]
    layers: NonZeroUsize,
    /// How many characters the trained model writes
    #[arg(long, value_name = "N", default_value = "200")]
    write: usize,
    /// Resume from this folder, and write checkpoints to it
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// Run this many simulated ranks in this process
    #[arg(long, value_name = "N")]
    simulate: Option<NonZeroUsize>,
}

/// The size of a model.
#[derive(Clone, Copy)]
pub struct Dimensions {
    /// How many distinct characters there are.
    pub alphabet: usize,
    /// How many characters the model sees.
    pub context: usize,
    /// How many features a character has.
    pub width: usize,
    /// How many layers there are.
    pub layers: usize,
}

/// One rank's share of a step.
pub struct Batch {
    /// How many passages it has, which may be none.
    pub passages: usize,
    /// The passages, end to end.
    pub inputs: Vec<Token>,
    /// The character that follows each of `inputs`.
    pub targets: Vec<Token>,
}

/// What the command line asks for.
pub struct Task {
    /// The size of the model.
    pub dimensions: Dimensions,
    /// How many steps to take.
    pub steps: usize,
    /// The folder of the checkpoints, if any are wanted.
    pub checkpoints: Option<PathBuf>,
    corpus: Corpus,
    sampler: Sampler,
    write: usize,
}

/// Reads the command line, and runs `train` on each rank that this process has.
pub fn main(name: &'static str, train: impl AsyncFn(Group, &Task) -> Outcome) -> ExitCode {
    let args = Args::from_arg_matches(&Args::command().name(name).get_matches())
        .unwrap_or_else(|error| error.exit());
    let run = || {
        let task = Task::new(&args)?;
        let Some(ranks) = args.simulate else {
            return block_on(async { train(collectix::init().await?, &task).await });
        };
        let report = Simulation::new(ranks.get()).run(|group| train(group, &task))?;
        let elapsed = report.elapsed();
        report.into_results().into_iter().flatten().collect::<Outcome>()?;
        println!("the simulated network took {elapsed:.1?} in all");
        Ok(())
    };
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{name}: {error}");
    ExitCode::FAILURE
}

impl Task {
    fn new(args: &Args) -> Outcome<Self> {
        let (path, context, width) = (args.text.display(), args.context.get(), args.width.get());
        let corpus = Corpus::read(&args.text).map_err(|error| format!("{path}: {error}"))?;
        let characters = corpus.tokens().len();
        if characters <= context {
            return Err(
                format!("{path}: {characters} characters are too few for a --context of {context}").into()
            );
        }
        if width % HEADS != 0 {
            return Err(format!("a --width of {width} cannot be divided among {HEADS} heads").into());
        }
        Ok(Self {
            dimensions: Dimensions {
                alphabet: corpus.alphabet().len(),
                context,
                width,
                layers: args.layers.get(),
            },
            steps: args.steps.get(),
            checkpoints: args.checkpoints.clone(),
            sampler: Sampler::new(characters - context, args.batch.get(), 0)?,
            corpus,
            write: args.write,
        })
    }

    /// How the ranks train together.
    pub fn options(&self) -> Options {
        let options = Options::new().clip_norm(1.0).sampler(self.sampler);
        match &self.checkpoints {
            Some(folder) => options.checkpoints(folder, STEPS_PER_CHECKPOINT),
            None => options,
        }
    }

    /// Announces the run.
    pub fn begin(&self, group: &Group, weights: usize) -> Progress {
        let (characters, ranks) = (self.corpus.tokens().len(), group.size());
        say(group, format!("{weights} weights, {characters} characters, world size {ranks}"));
        Progress::new(self.steps)
    }

    /// This rank's share of a step.
    pub fn batch(&self, step: usize, group: &Group) -> Batch {
        let starts = self.sampler.batch(step, group);
        let passage = |start: usize| &self.corpus.tokens()[start..][..self.dimensions.context];
        let shifted = |shift| starts.iter().flat_map(|start| passage(start + shift)).copied().collect();
        Batch { passages: starts.len(), inputs: shifted(0), targets: shifted(1) }
    }

    /// Checks that the ranks agree, and has the first continue the text. `scores` gives a score to every
    /// character in every place of one passage.
    pub async fn end(
        &self,
        group: &Group,
        weights: &[f32],
        scores: impl Fn(&[Token]) -> Outcome<Vec<f32>>,
    ) -> Outcome {
        check_identical(group, weights).await?;
        if group.rank() == 0 && self.write > 0 {
            let Dimensions { alphabet, context, .. } = self.dimensions;
            let (mut tokens, mut rng) = (self.corpus.tokens()[..context].to_vec(), Rng::with_seed(0));
            for start in 0..self.write {
                tokens.push(draw(&scores(&tokens[start..])?[(context - 1) * alphabet..], &mut rng));
            }
            say(group, format!("\n{}", self.corpus.decode(&tokens)));
        }
        Ok(())
    }
}

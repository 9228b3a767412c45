//! What the candle and the burn transformer share: the command line, the batches and the ending.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, ValueEnum};
use collectix::Group;
use collectix_sim::Simulation;
use collectix_train::{DiLoCo, Options, Sampler, Wire, block_on};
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
/// The held-out loss is the mean over this many passages, which are spread evenly over the held-out text.
const HELD_OUT_PASSAGES: usize = 1000;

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
    /// The form in which gradients travel
    #[arg(long, default_value = "f32", ignore_case = true)]
    wire: WireName,
    /// Train with Streaming DiLoCo, which exchanges each weight once in this many steps
    #[arg(long, value_name = "N")]
    diloco: Option<NonZeroUsize>,
    /// Keep this percentage of the text's end out of training, and report the loss on it
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..100))]
    held_out: Option<u8>,
    /// Decides the first weights and the order of the passages
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u32,
    /// Run this many simulated ranks in this process
    #[arg(long, value_name = "N")]
    simulate: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum WireName {
    F32,
    Bf16,
    Int8,
    Int4,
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
    /// The settings of DiLoCo, if it is wanted.
    pub diloco: Option<DiLoCo>,
    wire: Wire,
    seed: u32,
    corpus: Corpus,
    /// Where the held-out text starts.
    held_out: usize,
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
        let held_out = args.held_out.map(|percent| corpus.tokens().len() * usize::from(percent) / 100);
        let characters = corpus.tokens().len() - held_out.unwrap_or(0);
        if let Some(characters) =
            [Some(characters), held_out].into_iter().flatten().find(|&len| len <= context)
        {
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
            sampler: Sampler::new(characters - context, args.batch.get(), args.seed.into())?,
            diloco: args.diloco.map(|period| DiLoCo::every(period.get())),
            wire: match args.wire {
                WireName::F32 => Wire::F32,
                WireName::Bf16 => Wire::Bf16Feedback,
                WireName::Int8 => Wire::Int8,
                WireName::Int4 => Wire::Int4,
            },
            seed: args.seed,
            held_out: characters,
            corpus,
            write: args.write,
        })
    }

    /// How the ranks train together.
    pub fn options(&self) -> Options {
        let options = Options::new().clip_norm(1.0).sampler(self.sampler).wire(self.wire);
        let options = self.diloco.into_iter().fold(options, Options::diloco);
        match &self.checkpoints {
            Some(folder) => options.checkpoints(folder, STEPS_PER_CHECKPOINT),
            None => options,
        }
    }

    /// The seed of a rank's first weights. Each rank draws different ones, and rank 0's replace the rest.
    pub fn seed(&self, group: &Group) -> u64 {
        u64::from(self.seed) << 32 | group.rank() as u64
    }

    /// Announces the run.
    pub fn begin(&self, group: &Group, weights: usize) -> Progress {
        let (characters, ranks) = (self.corpus.tokens().len(), group.size());
        say(group, format!("{weights} weights, {characters} characters, world size {ranks}"));
        Progress::new(self.steps).of_one_rank(self.diloco.is_some())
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
        if group.rank() == 0 && self.held_out < self.corpus.tokens().len() {
            say(group, format!("held-out loss {:.5}", self.held_out_loss(&scores)?));
        }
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

    /// The mean cross-entropy of a character.
    fn held_out_loss(&self, scores: impl Fn(&[Token]) -> Outcome<Vec<f32>>) -> Outcome<f64> {
        let Dimensions { alphabet, context, .. } = self.dimensions;
        let passages = self.corpus.tokens()[self.held_out..].windows(context + 1);
        let (stride, mut losses) = (passages.len().div_ceil(HELD_OUT_PASSAGES), Vec::new());
        for passage in passages.step_by(stride) {
            for (row, &next) in scores(&passage[..context])?.chunks(alphabet).zip(&passage[1..]) {
                let excess = |&score: &f32| f64::from(score - row[next as usize]);
                losses.push(row.iter().map(excess).map(f64::exp).sum::<f64>().ln());
            }
        }
        Ok(losses.iter().sum::<f64>() / losses.len() as f64)
    }
}

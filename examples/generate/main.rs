//! Continues a text with GPT-2, whose weights are divided among any number of ranks.
//!
//! ```text
//! cargo build --release --example generate --features collectix-examples/hub
//! target/release/examples/generate "The capital of France is"
//! RAYON_NUM_THREADS=1 collectix run -n 2 -- target/release/examples/generate "The capital of France is"
//! ```

mod files;
mod gpt2;

use std::error::Error;
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use clap::Parser;
use tokenizers::Tokenizer;

use self::gpt2::{Config, Gpt2};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// Continues a text with GPT-2, always with the likeliest token.
#[derive(Parser)]
#[command(name = "generate")]
struct Args {
    /// The text to continue
    prompt: String,
    /// How many tokens to add, unless the model ends the text sooner
    #[arg(long, default_value = "50")]
    tokens: NonZeroUsize,
    /// A name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// Also print the ids of the new tokens
    #[arg(long)]
    ids: bool,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("generate: {error}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> Outcome {
    if args.prompt.is_empty() {
        return Err("the prompt is empty".into());
    }
    let [config, tokenizer, weights] = files::find(&args.model)?;
    let config: Config = load(&config, |bytes| Ok(serde_json::from_slice(&bytes)?))?;
    let tokenizer = load(&tokenizer, Tokenizer::from_bytes)?;
    let prompt = tokenizer.encode(args.prompt.as_str(), false)?.get_ids().to_vec();
    check(&config, prompt.len(), args.tokens.get())?;

    let group = collectix::init().wait()?;
    let (ranks, heads) = (group.size(), config.n_head);
    if ranks > heads {
        return Err(format!("{ranks} ranks are too many for a model with {heads} attention heads").into());
    }
    // The whole checkpoint is freed once each layer has copied its share.
    let mut model = load(&weights, |bytes| {
        Ok(Gpt2::new(
            &group,
            &config,
            &VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)?,
        )?)
    })?;

    // All ranks get the same logits, so they choose the same tokens and stop together.
    let mut last = likeliest(&model.read(&prompt)?);
    let mut new = vec![last];
    let start = Instant::now();
    while new.len() < args.tokens.get() && Some(last) != config.eos_token_id {
        last = likeliest(&model.read(&[last])?);
        new.push(last);
    }
    let seconds = start.elapsed().as_secs_f64();

    if group.rank() == 0 {
        println!("{}", tokenizer.decode(&[&prompt[..], &new].concat(), true)?);
        if args.ids {
            println!("ids: {new:?}");
        }
        // The first token comes from reading the prompt, which is not timed.
        if let timed @ 1.. = new.len() - 1 {
            println!("{:.2} tokens a second", timed as f64 / seconds);
        }
    }
    Ok(())
}

/// Reads and parses a file, and names it in any error.
fn load<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Outcome<T>) -> Outcome<T> {
    let parsed = fs::read(path).map_err(Into::into).and_then(parse);
    parsed.map_err(|error| format!("{}: {error}", path.display()).into())
}

fn check(config: &Config, prompt: usize, tokens: usize) -> Outcome {
    let Config { n_positions, activation_function, .. } = config;
    let problem = if activation_function != "gelu_new" {
        format!("the model's activation is {activation_function}, and only GPT-2's gelu_new is supported")
    } else if prompt == 0 {
        "the prompt has no tokens".into()
    } else if prompt.saturating_add(tokens) > *n_positions {
        format!(
            "a prompt of {prompt} tokens and {tokens} more do not fit the model's context of {n_positions}"
        )
    } else {
        return Ok(());
    };
    Err(problem.into())
}

fn likeliest(logits: &[f32]) -> u32 {
    let mut best = (0, f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit > best.1 {
            best = (token, logit);
        }
    }
    best.0
}

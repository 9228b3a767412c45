//! The `generate` example on a tiny random GPT-2, against a whole model that has no cache and takes one head at a time.

#[path = "../generate/gpt2.rs"]
#[expect(dead_code, reason = "only the example reads some of the configuration")]
mod gpt2;

use std::collections::HashMap;
use std::env::{self, consts::EXE_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{fs, thread};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use collectix::launch::Job;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use self::gpt2::{Config, Gpt2};

const CPU: &Device = &Device::Cpu;
// Neither two nor three ranks divide the heads or the vocabulary evenly.
const HEADS: usize = 5;
const VOCABULARY: usize = 31;
const HEAD_WIDTH: usize = 4;
const WIDTH: usize = HEADS * HEAD_WIDTH;
const LAYERS: usize = 2;
const CONTEXT: usize = 12;
/// Token 3 is the word `w3`, and so on.
const PROMPT: (&str, [u32; 3]) = ("w3 w30 w7", [3, 30, 7]);

type Weights = HashMap<String, Tensor>;

fn config() -> Value {
    json!({
        "vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS,
        "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
    })
}

fn weights() -> Weights {
    let (mut weights, mut rng) = (Weights::new(), fastrand::Rng::with_seed(1));
    let mut add = |name: String, shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0).collect();
        weights.insert(name, Tensor::from_vec(values, shape, CPU).unwrap());
    };
    add("wte.weight".into(), &[VOCABULARY, WIDTH]);
    add("wpe.weight".into(), &[CONTEXT, WIDTH]);
    let block: [(&str, &[usize]); 6] = [
        ("ln_1", &[WIDTH]),
        ("attn.c_attn", &[WIDTH, 3 * WIDTH]),
        ("attn.c_proj", &[WIDTH, WIDTH]),
        ("ln_2", &[WIDTH]),
        ("mlp.c_fc", &[WIDTH, 4 * WIDTH]),
        ("mlp.c_proj", &[4 * WIDTH, WIDTH]),
    ];
    let layers =
        (0..LAYERS).flat_map(|layer| block.map(|(name, shape)| (format!("h.{layer}.{name}"), shape)));
    for (name, shape) in layers.chain([("ln_f".into(), &[WIDTH][..])]) {
        add(format!("{name}.weight"), shape);
        add(format!("{name}.bias"), &shape[shape.len() - 1..]);
    }
    weights
}

fn reference_logits(weights: &Weights, tokens: &[u32]) -> Result<Vec<f32>> {
    let get = |name: &str, kind| &weights[&format!("{name}.{kind}")];
    let linear = |x: &Tensor, name: &str| x.matmul(get(name, "weight"))?.broadcast_add(get(name, "bias"));
    let norm = |x: &Tensor, name: &str| {
        let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let normal = centred.broadcast_div(&(centred.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?)?;
        normal.broadcast_mul(get(name, "weight"))?.broadcast_add(get(name, "bias"))
    };
    let mask = Tensor::tril2(tokens.len(), DType::F32, CPU)?.log()?;
    let embedded = get("wte", "weight").index_select(&Tensor::new(tokens, CPU)?, 0)?;
    let mut x = (embedded + get("wpe", "weight").narrow(0, 0, tokens.len())?)?;
    for layer in 0..LAYERS {
        let name = |name| format!("h.{layer}.{name}");
        let qkv = linear(&norm(&x, &name("ln_1"))?, &name("attn.c_attn"))?;
        let head = |head| {
            let part = |part| qkv.narrow(1, part * WIDTH + head * HEAD_WIDTH, HEAD_WIDTH)?.contiguous();
            let scores = (part(0)?.matmul(&part(1)?.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
            candle_nn::ops::softmax(&(scores + &mask)?, 1)?.matmul(&part(2)?)
        };
        let heads = Tensor::cat(&(0..HEADS).map(head).collect::<Result<Vec<_>>>()?, 1)?;
        x = (x + linear(&heads, &name("attn.c_proj"))?)?;
        let hidden = linear(&norm(&x, &name("ln_2"))?, &name("mlp.c_fc"))?.gelu()?;
        x = (x + linear(&hidden, &name("mlp.c_proj"))?)?;
    }
    norm(&x, "ln_f")?.matmul(&get("wte", "weight").t()?)?.get(tokens.len() - 1)?.to_vec1()
}

/// The prompt and the tokens that follow it, up to a full context.
fn reference_text() -> Vec<u32> {
    let (weights, mut tokens) = (weights(), PROMPT.1.to_vec());
    while tokens.len() < CONTEXT {
        let logits = Tensor::new(reference_logits(&weights, &tokens).unwrap(), CPU).unwrap();
        tokens.push(logits.argmax(0).unwrap().to_scalar().unwrap());
    }
    tokens
}

#[test]
fn the_logits_are_those_of_the_whole_model_on_one_two_and_three_ranks() {
    let (weights, tokens) = (weights(), [3, 30, 7, 0, 19, 19, 4, 11, 26, 1, 8, 15]);
    let config: Config = serde_json::from_value(config()).unwrap();
    let run = |group| {
        let builder = VarBuilder::from_tensors(weights.clone(), DType::F32, CPU);
        let mut model = Gpt2::new(&group, &config, &builder).unwrap();
        for new in [0..4, 4..5, 5..6, 6..11, 11..12] {
            let expected = reference_logits(&weights, &tokens[..new.end]).unwrap();
            let logits = model.read(&tokens[new]).unwrap();
            let is_close = logits.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(logits.len() == VOCABULARY && is_close, "{logits:?} is not {expected:?}");
        }
    };
    for ranks in 1..=3 {
        thread::scope(|scope| {
            for group in collectix::local(ranks).unwrap() {
                scope.spawn(|| run(group));
            }
        });
    }
}

/// The tensors are saved with the prefix that some checkpoints have.
fn save_model(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let words = Map::from_iter((0..VOCABULARY).map(|token| (format!("w{token}"), token.into())));
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let weights = weights().into_iter().map(|(name, tensor)| (format!("transformer.{name}"), tensor));
    candle_core::safetensors::save(&weights.collect(), folder.path().join("model.safetensors")).unwrap();
    folder
}

/// Cargo builds the examples beside the tests, unless it is told to build only this one.
fn example() -> PathBuf {
    env::current_exe().unwrap().with_file_name(format!("../examples/generate{EXE_SUFFIX}"))
}

/// A launcher prints its ranks' output, so it needs a process of its own for that to be read.
#[test]
#[ignore = "started by the other tests"]
fn launcher() {
    let Ok(job) = env::var("GENERATE_JOB") else { return };
    let (ranks, args): (usize, Vec<String>) = serde_json::from_str(&job).unwrap();
    Job::new(ranks, example()).args(args).env("RAYON_NUM_THREADS", "1").run().unwrap();
}

/// Whether the job succeeded, and all that it printed.
fn generate(ranks: usize, model: &Path, prompt: &str, tokens: usize) -> (bool, String) {
    let job = json!([ranks, [prompt, "--model", model, "--tokens", tokens.to_string(), "--ids"]]);
    let mut launcher = Command::new(env::current_exe().unwrap());
    launcher.args(["--exact", "launcher", "--ignored"]).env("GENERATE_JOB", job.to_string());
    let Output { status, stdout, stderr } = launcher.output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[test]
fn the_example_writes_the_same_text_on_one_two_and_three_processes() {
    let (folder, expected) = (save_model(&config()), reference_text());
    let text = Vec::from_iter(expected.iter().map(|token| format!("w{token}"))).join(" ");
    let new = &expected[PROMPT.1.len()..];
    for ranks in 1..=3 {
        let (succeeded, output) = generate(ranks, folder.path(), PROMPT.0, new.len());
        assert!(succeeded, "{output}");
        for line in [&text, &format!("ids: {new:?}"), " tokens a second"] {
            assert_eq!(output.matches(line).count(), 1, "{line} in {output}");
        }
    }
}

#[test]
fn the_example_stops_at_the_end_of_the_text() {
    let (mut config, first) = (config(), reference_text()[PROMPT.1.len()]);
    config["eos_token_id"] = first.into();
    let (succeeded, output) = generate(2, save_model(&config).path(), PROMPT.0, 5);
    assert!(succeeded && output.contains(&format!("ids: [{first}]")), "{output}");
}

#[test]
fn bad_input_is_named() {
    let refused = |(succeeded, output): (bool, String), reason: &str| {
        assert!(!succeeded && output.contains(reason), "{output}");
    };
    let folder = save_model(&config());
    let model = folder.path();
    refused(generate(1, model, "", 1), "the prompt is empty");
    refused(generate(1, model, " ", 1), "the prompt has no tokens");
    refused(generate(1, model, PROMPT.0, 10), "3 tokens and 10 more do not fit the model's context of 12");
    refused(generate(6, model, PROMPT.0, 1), "6 ranks are too many for a model with 5 attention heads");
    refused(generate(1, &model.join("missing"), PROMPT.0, 1), "missing is not a folder");
    fs::remove_file(model.join("model.safetensors")).unwrap();
    refused(generate(1, model, PROMPT.0, 1), "model.safetensors: ");

    let mut relu = config();
    relu["activation_function"] = "relu".into();
    refused(generate(1, save_model(&relu).path(), PROMPT.0, 1), "the model's activation is relu");
}

//! GPT-2, with its attention heads, perceptrons and output projection divided among the ranks.
//!
//! A token costs two all-reduces in each block, and one all-gather of the logits. Every rank holds the embeddings and
//! the layer norms whole.

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{Embedding, LayerNorm, VarBuilder, embedding, layer_norm, ops};
use collectix::Group;
use collectix_train::candle::{ColumnParallelLinear, RowParallelLinear, Split};
use serde::Deserialize;

/// The fields of `config.json` that matter here.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub eos_token_id: Option<u32>,
    pub activation_function: String,
    pub n_head: usize,
    n_embd: usize,
    n_inner: Option<usize>,
    n_layer: usize,
    layer_norm_epsilon: f64,
}

pub struct Gpt2 {
    tokens: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: LayerNorm,
    output: ColumnParallelLinear,
    /// How many tokens the model has read.
    len: usize,
}

impl Gpt2 {
    pub fn new(group: &Group, config: &Config, all: &VarBuilder) -> Result<Self> {
        let Config { vocab_size, n_embd, .. } = *config;
        // Checkpoints come with and without this prefix.
        let body = if all.contains_tensor("wte.weight") { all.clone() } else { all.pp("transformer") };
        let tokens = embedding(vocab_size, n_embd, body.pp("wte"))?;
        let output = if all.contains_tensor("lm_head.weight") {
            all.get((vocab_size, n_embd), "lm_head.weight")?
        } else {
            tokens.embeddings().clone()
        };
        let blocks = (0..config.n_layer).map(|layer| Block::new(group, config, &body.pp("h").pp(layer)));
        Ok(Self {
            tokens,
            positions: body.get((config.n_positions, n_embd), "wpe.weight")?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: layer_norm(n_embd, config.layer_norm_epsilon, body.pp("ln_f"))?,
            output: ColumnParallelLinear::new(group, &output, None, Split::new())?.gather_output(true),
            len: 0,
        })
    }

    /// Reads `tokens`, which follow those of earlier calls, and returns the logits of the next token.
    pub fn read(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let positions = self.positions.narrow(0, self.len, tokens.len())?;
        let mut state = (Tensor::new(tokens, &Device::Cpu)?.apply(&self.tokens)? + positions)?;
        let mask = causal_mask(self.len, tokens.len())?;
        for block in &mut self.blocks {
            state = block.forward(&state, &mask)?;
        }
        self.len += tokens.len();
        state.get(tokens.len() - 1)?.apply(&self.norm)?.apply(&self.output)?.to_vec1()
    }
}

/// Added to the attention scores of `new` tokens that follow `old` ones, so that no token sees a later one.
fn causal_mask(old: usize, new: usize) -> Result<Tensor> {
    let row = |query| (0..old + new).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 });
    Tensor::from_vec((old..old + new).flat_map(row).collect(), (new, old + new), &Device::Cpu)
}

struct Block {
    attention_norm: LayerNorm,
    qkv: ColumnParallelLinear,
    mix: RowParallelLinear,
    perceptron_norm: LayerNorm,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
    head_width: usize,
    /// The keys and values of this rank's heads, each of shape `[heads, tokens, head_width]`.
    cache: KvCache,
}

impl Block {
    fn new(group: &Group, config: &Config, weights: &VarBuilder) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        // GPT-2 stores a weight as `[inputs, outputs]`, the transpose of what the layers take.
        let load = |name, inputs: usize, outputs: usize| -> Result<_> {
            let layer = weights.pp(name);
            Ok((layer.get((inputs, outputs), "weight")?.t()?, layer.get(outputs, "bias")?))
        };
        let column = |(weight, bias), split| ColumnParallelLinear::new(group, &weight, Some(&bias), split);
        let row = |(weight, bias), split| RowParallelLinear::new(group, &weight, Some(&bias), split);
        let norm = |name| layer_norm(width, config.layer_norm_epsilon, weights.pp(name));
        let by_head = Split::new().heads(config.n_head);
        Ok(Self {
            attention_norm: norm("ln_1")?,
            qkv: column(load("attn.c_attn", width, 3 * width)?, by_head.clone().fused([width; 3]))?,
            mix: row(load("attn.c_proj", width, width)?, by_head)?,
            perceptron_norm: norm("ln_2")?,
            up: column(load("mlp.c_fc", width, inner)?, Split::new())?,
            down: row(load("mlp.c_proj", inner, width)?, Split::new())?,
            head_width: width / config.n_head,
            cache: KvCache::new(1, config.n_positions),
        })
    }

    /// `state` has a row for each new token, and is the same on every rank.
    fn forward(&mut self, state: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let attended = self.attend(&self.attention_norm.forward(state)?, mask)?;
        let state = (state + attended)?;
        let hidden = state.apply(&self.perceptron_norm)?.apply(&self.up)?.gelu()?;
        state + hidden.apply(&self.down)?
    }

    fn attend(&mut self, input: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let tokens = input.dim(0)?;
        let qkv = input.apply(&self.qkv)?.reshape((tokens, 3, (), self.head_width))?;
        // Its shape is now `[3, this rank's heads, tokens, head_width]`.
        let qkv = qkv.permute((1, 2, 0, 3))?.force_contiguous()?;
        let (keys, values) = self.cache.append(&qkv.get(1)?, &qkv.get(2)?)?;
        let scores = (qkv.get(0)?.matmul(&keys.t()?)? / (self.head_width as f64).sqrt())?;
        let heads = ops::softmax_last_dim(&scores.broadcast_add(mask)?)?.matmul(&values)?;
        heads.transpose(0, 1)?.reshape((tokens, ()))?.apply(&self.mix)
    }
}

//! A decoder-only transformer. It knows nothing of ranks, and only marks where its blocks begin.

use std::collections::BTreeMap;

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Init, Linear, VarBuilder, VarMap, embedding, linear, linear_no_bias, ops};
use collectix_examples::transformer::{Dimensions, HEADS};
use collectix_train::candle::Marks;
use fastrand::Rng;

pub struct Transformer {
    characters: Embedding,
    places: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    output: Linear,
    /// Added to the attention scores, so that no place sees a later one.
    mask: Tensor,
}

struct Block {
    norms: [Norm; 2],
    /// Queries, keys and values.
    projections: [Linear; 3],
    mix: Linear,
    up: Linear,
    down: Linear,
}

/// Layer normalisation, since candle's own has no backward pass.
struct Norm {
    scale: Tensor,
    shift: Tensor,
}

impl Transformer {
    pub fn new(
        Dimensions { alphabet, context, width, layers }: Dimensions,
        vars: &VarMap,
        seed: u64,
    ) -> Result<Self> {
        let builder = VarBuilder::from_varmap(vars, DType::F32, &Device::Cpu);
        let blocks = (0..layers).map(|layer| Block::new(width, builder.pp("blocks").pp(layer)));
        let model = Self {
            characters: embedding(alphabet, width, builder.pp("characters"))?,
            places: builder.get((context, width), "places")?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: Norm::new(width, builder.pp("norm"))?,
            output: linear(width, alphabet, builder.pp("output"))?,
            mask: Tensor::tril2(context, DType::F32, &Device::Cpu)?.log()?,
        };

        // candle's generator takes no seed on the CPU, and a run should be repeatable.
        let mut rng = Rng::with_seed(seed);
        for (_, var) in by_name(vars).iter().filter(|(name, _)| !name.contains("norm")) {
            let noise = (0..var.elem_count()).map(|_| (2.0 * rng.f32() - 1.0) / (width as f32).sqrt());
            var.set(&Tensor::from_iter(noise, &Device::Cpu)?.reshape(var.shape())?)?;
        }
        Ok(model)
    }

    /// From passages of characters to a row of scores for each place of each.
    pub fn forward(&self, passages: &Tensor, marks: &Marks) -> Result<Tensor> {
        let mut features = self.characters.forward(passages)?.broadcast_add(&self.places)?.flatten_to(1)?;
        for block in &self.blocks {
            features = block.forward(&marks.mark(&features)?, &self.mask)?;
        }
        features.apply(&self.norm)?.apply(&self.output)
    }
}

impl Block {
    fn new(width: usize, builder: VarBuilder) -> Result<Self> {
        let project = |name| linear_no_bias(width, width, builder.pp(name));
        Ok(Self {
            norms: [Norm::new(width, builder.pp("norm0"))?, Norm::new(width, builder.pp("norm1"))?],
            projections: [project("queries")?, project("keys")?, project("values")?],
            mix: linear(width, width, builder.pp("mix"))?,
            up: linear(width, 4 * width, builder.pp("up"))?,
            down: linear(4 * width, width, builder.pp("down"))?,
        })
    }

    fn forward(&self, features: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let features = (features + self.attend(&features.apply(&self.norms[0])?, mask)?)?;
        &features + features.apply(&self.norms[1])?.apply(&self.up)?.relu()?.apply(&self.down)?
    }

    fn attend(&self, features: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (context, head_width) = (mask.dim(0)?, features.dim(1)? / HEADS);
        let [queries, keys, values] = self.projections.each_ref().map(|projection| {
            features
                .apply(projection)?
                .reshape(((), context, HEADS, head_width))?
                .transpose(1, 2)?
                .contiguous()
        });
        let scores = (queries?.matmul(&keys?.t()?)? / (head_width as f64).sqrt())?.broadcast_add(mask)?;
        let attended = ops::softmax(&scores, D::Minus1)?.matmul(&values?)?;
        attended.transpose(1, 2)?.reshape(features.shape())?.apply(&self.mix)
    }
}

impl Norm {
    fn new(width: usize, builder: VarBuilder) -> Result<Self> {
        let constant = |name, value| builder.get_with_hints(width, name, Init::Const(value));
        Ok(Self { scale: constant("scale", 1.0)?, shift: constant("shift", 0.0)? })
    }
}

impl Module for Norm {
    fn forward(&self, features: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(features, &self.scale, &self.shift, 1e-5)
    }
}

/// All weights, in the same order in every process.
pub fn weights(vars: &VarMap) -> Result<Vec<f32>> {
    let flat = by_name(vars).into_values().map(|var| var.flatten_all());
    Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?.to_vec1()
}

fn by_name(vars: &VarMap) -> BTreeMap<String, Var> {
    vars.data().lock().expect("nothing panics under this lock").clone().into_iter().collect()
}

//! A decoder-only transformer. It knows nothing of ranks, and only marks where its blocks begin.

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::tensor::{Device, Int, Tensor};
use collectix_examples::transformer::{Dimensions, HEADS};
use collectix_train::burn::Marks;

#[derive(Module, Debug)]
pub struct Transformer {
    characters: Embedding,
    places: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    output: Linear,
}

impl Transformer {
    pub fn new(Dimensions { alphabet, context, width, layers }: Dimensions, device: &Device) -> Self {
        let blocks = TransformerEncoderConfig::new(width, 4 * width, HEADS, layers);
        Self {
            characters: EmbeddingConfig::new(alphabet, width).init(device),
            places: EmbeddingConfig::new(context, width).init(device),
            blocks: blocks.with_dropout(0.0).with_norm_first(true).init(device),
            norm: LayerNormConfig::new(width).init(device),
            output: LinearConfig::new(width, alphabet).init(device),
        }
    }

    /// From passages of characters to a row of scores for each place of each.
    pub fn forward(&self, passages: Tensor<2, Int>, marks: &Marks) -> Tensor<2> {
        let [count, context] = passages.dims();
        let mask = generate_autoregressive_mask(count, context, &passages.device());
        let mut features = self.characters.forward(passages) + self.places.weight.val().unsqueeze();
        for block in &self.blocks.layers {
            features = block.forward(marks.mark(features), None, Some(mask.clone()));
        }
        self.output.forward(self.norm.forward(features)).flatten(0, 1)
    }

    /// All weights, in the same order in every process.
    pub fn weights(&self) -> Vec<f32> {
        struct Collector(Vec<f32>);
        impl ModuleVisitor for Collector {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.extend(param.val().into_data().iter::<f32>());
            }
        }
        let mut collector = Collector(Vec::new());
        self.visit(&mut collector);
        collector.0
    }
}

//! The model: an embedding of each character in the context, two tanh layers, and a softmax.

use std::iter::{once, zip};

use fastrand::Rng;

use crate::corpus::{CONTEXT, Example, Token};
use crate::layer::{Dense, Embedding};

const EMBEDDING: usize = 16;
const HIDDEN: usize = 192;
/// The temperature is below one, so that a sample favours the likelier characters.
const TEMPERATURE: f32 = 0.5;

/// Predicts a character from the [`CONTEXT`] before it.
#[derive(Clone)]
pub struct Model {
    alphabet: usize,
    embedding: Embedding,
    dense: [Dense; 3],
}

impl Model {
    /// A model with random weights, for this many distinct characters.
    pub fn new(alphabet: usize, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let shapes = [(CONTEXT * EMBEDDING, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, alphabet)];
        Self {
            alphabet,
            embedding: Embedding::new(alphabet, EMBEDDING, rng),
            dense: shapes.map(|(inputs, outputs)| Dense::new(inputs, outputs, rng)),
        }
    }

    /// The weights of each layer, from the input to the output.
    pub fn layers(&self) -> impl Iterator<Item = &[f32]> {
        once(&self.embedding.weights[..]).chain(self.dense.iter().map(|layer| &layer.weights[..]))
    }

    /// The same as [`layers`](Self::layers), to change.
    pub fn layers_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        once(&mut self.embedding.weights[..]).chain(self.dense.iter_mut().map(|layer| &mut layer.weights[..]))
    }

    /// Returns the mean of the examples' cross-entropies, and the backward pass that computes its gradient.
    pub fn forward(&self, examples: &[Example]) -> (f32, Backward<'_>) {
        let scale = 1.0 / examples.len() as f32;
        let tokens: Vec<_> = examples.iter().flat_map(|example| example.context).collect();
        let (inputs, mut scores) = self.scores(&tokens);
        let mut loss = 0.0;
        for (example, row) in zip(examples, scores.chunks_mut(self.alphabet)) {
            let score = row[example.next as usize];
            loss += softmax(row) - score;
            // The gradient of the scores is the prediction less the truth.
            row[example.next as usize] -= 1.0;
            row.iter_mut().for_each(|d_score| *d_score *= scale);
        }
        (scale * loss, Backward { model: self, tokens: Some(tokens), inputs, d_output: scores })
    }

    /// Returns the prompt and `len` tokens drawn to follow it.
    pub fn sample(&self, prompt: [Token; CONTEXT], len: usize, seed: u64) -> Vec<Token> {
        let mut rng = Rng::with_seed(seed);
        let mut tokens = prompt.to_vec();
        for start in 0..len {
            let (_, scores) = self.scores(&tokens[start..]);
            tokens.push(draw(&scores, &mut rng));
        }
        tokens
    }

    /// Returns the input of each dense layer, and for each context a score for every character.
    fn scores(&self, tokens: &[Token]) -> (Vec<Vec<f32>>, Vec<f32>) {
        let [first, second, output] = &self.dense;
        let tanh = |values: Vec<f32>| values.into_iter().map(f32::tanh).collect::<Vec<_>>();
        let embedded = self.embedding.forward(tokens);
        let lower = tanh(first.forward(&embedded));
        let upper = tanh(second.forward(&lower));
        let scores = output.forward(&upper);
        (vec![embedded, lower, upper], scores)
    }
}

/// The backward pass. It yields each layer's number and gradient from the output to the input, and computes none
/// before it is asked for, so the caller can send one on its way before the next is begun.
pub struct Backward<'a> {
    model: &'a Model,
    /// The inputs of the layers that are still to come: the embedding's, and the dense ones'.
    tokens: Option<Vec<Token>>,
    inputs: Vec<Vec<f32>>,
    /// The gradient of the output of the layer that comes next.
    d_output: Vec<f32>,
}

impl Iterator for Backward<'_> {
    type Item = (usize, Vec<f32>);

    fn next(&mut self) -> Option<Self::Item> {
        let Some(input) = self.inputs.pop() else {
            return Some((0, self.model.embedding.backward(&self.tokens.take()?, &self.d_output)));
        };
        let layer = self.inputs.len();
        let (d_weights, mut d_input) = self.model.dense[layer].backward(&input, &self.d_output);
        // Every input but the first came through a tanh.
        if layer > 0 {
            zip(&mut d_input, input).for_each(|(d, tanh)| *d *= 1.0 - tanh * tanh);
        }
        self.d_output = d_input;
        Some((1 + layer, d_weights))
    }
}

/// Draws the next token, given a score for each.
pub fn draw(scores: &[f32], rng: &mut Rng) -> Token {
    // The best score under Gumbel noise is a draw from the softmax.
    let noisy = scores.iter().map(|score| score / TEMPERATURE - (-rng.f32().ln()).ln());
    zip(0.., noisy).max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(token, _)| token)
}

/// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
fn softmax(scores: &mut [f32]) -> f32 {
    let max = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - max).exp());
    let sum: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
    max + sum.ln()
}

//! The two kinds of layer. Each keeps its weights in one vector, so its gradient is one buffer to reduce.
//!
//! Activations are matrices in row-major order, with a row for each example.

use std::iter::zip;

use fastrand::Rng;

use crate::corpus::Token;

/// Looks up a vector for each token.
#[derive(Clone)]
pub(crate) struct Embedding {
    pub weights: Vec<f32>,
    width: usize,
}

impl Embedding {
    pub fn new(alphabet: usize, width: usize, rng: &mut Rng) -> Self {
        Self { weights: noise(alphabet * width, 1.0, rng), width }
    }

    pub fn forward(&self, tokens: &[Token]) -> Vec<f32> {
        let row = |&token| &self.weights[token as usize * self.width..][..self.width];
        tokens.iter().flat_map(row).copied().collect()
    }

    /// The gradient of the weights, given that of the output.
    pub fn backward(&self, tokens: &[Token], d_output: &[f32]) -> Vec<f32> {
        let mut d_weights = vec![0.0; self.weights.len()];
        for (&token, d_row) in zip(tokens, d_output.chunks(self.width)) {
            add_scaled(&mut d_weights[token as usize * self.width..][..self.width], 1.0, d_row);
        }
        d_weights
    }
}

/// An affine map.
#[derive(Clone)]
pub struct Dense {
    /// The biases, then a row for each input.
    pub weights: Vec<f32>,
    inputs: usize,
    outputs: usize,
}

impl Dense {
    /// A layer with random weights.
    pub fn new(inputs: usize, outputs: usize, rng: &mut Rng) -> Self {
        Self { weights: noise((1 + inputs) * outputs, (inputs as f32).sqrt().recip(), rng), inputs, outputs }
    }

    /// The output for each row of `input`.
    pub fn forward(&self, input: &[f32]) -> Vec<f32> {
        let (biases, matrix) = self.weights.split_at(self.outputs);
        let mut output = biases.repeat(input.len() / self.inputs);
        for (x, y) in zip(input.chunks(self.inputs), output.chunks_mut(self.outputs)) {
            for (&x, row) in zip(x, matrix.chunks(self.outputs)) {
                add_scaled(y, x, row);
            }
        }
        output
    }

    /// The gradients of the weights and of the input, given that of the output.
    pub fn backward(&self, input: &[f32], d_output: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let matrix = &self.weights[self.outputs..];
        let mut d_weights = vec![0.0; self.weights.len()];
        let mut d_input = Vec::with_capacity(input.len());
        let (d_biases, d_matrix) = d_weights.split_at_mut(self.outputs);
        for (x, d_y) in zip(input.chunks(self.inputs), d_output.chunks(self.outputs)) {
            add_scaled(d_biases, 1.0, d_y);
            for (&x, d_row) in zip(x, d_matrix.chunks_mut(self.outputs)) {
                add_scaled(d_row, x, d_y);
            }
            d_input.extend(matrix.chunks(self.outputs).map(|row| dot(row, d_y)));
        }
        (d_weights, d_input)
    }
}

fn noise(len: usize, amplitude: f32, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| amplitude * (2.0 * rng.f32() - 1.0)).collect()
}

fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    zip(sums, terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Keeps several sums, because the compiler may not reorder a single one to vectorise it.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in zip(a, b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    zip(a_rest, b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

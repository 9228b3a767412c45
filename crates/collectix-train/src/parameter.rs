//! A model's parameters, as the ranks describe them to each other.

use std::fmt;
use std::iter::zip;

use serde::{Deserialize, Serialize};

use crate::error::refuse;
use crate::{Result, Values};

/// A named tensor of a model, lent for the start of training.
pub struct Parameter<'a> {
    pub(crate) spec: Spec,
    pub(crate) weights: Box<dyn Values + 'a>,
}

impl<'a> Parameter<'a> {
    /// A parameter that is trained. `weights` has as many elements as `shape` calls for.
    pub fn new(name: impl Into<String>, shape: &[usize], weights: &'a mut (impl Values + ?Sized)) -> Self {
        let dtype = weights.dtype().to_string();
        let spec = Spec { name: name.into(), shape: shape.to_vec(), dtype, is_trained: true };
        Self { spec, weights: Box::new(weights) }
    }

    /// The same, but only checked and broadcast. It takes no gradient, and no room in a bucket.
    #[must_use]
    pub fn frozen(mut self) -> Self {
        self.spec.is_trained = false;
        self
    }
}

impl fmt::Debug for Parameter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({})", self.spec)
    }
}

/// What must be the same about a parameter on all ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub name: String,
    pub shape: Vec<usize>,
    /// The type is text, because frameworks have types that no collective knows.
    pub dtype: String,
    pub is_trained: bool,
}

impl Spec {
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |len, &side| len.saturating_mul(side))
    }

    /// Whether converting to `f32` and back loses nothing.
    pub fn fits_f32(&self) -> bool {
        matches!(&*self.dtype, "f32" | "f16" | "bf16" | "flex32")
    }
}

/// Checks that a caller has passed the weights of all parameters.
pub(crate) fn check_counts(call: &str, weights: &[impl Values], specs: &[Spec]) -> Result<()> {
    if weights.len() != specs.len() {
        refuse!("{call}: there are {} weights, for {} parameters", weights.len(), specs.len());
    }
    match zip(weights, specs).find(|(values, spec)| values.element_count() != spec.len()) {
        Some((values, spec)) => refuse!("{call}: there are {} weights for {spec}", values.element_count()),
        None => Ok(()),
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, shape, dtype, is_trained } = self;
        write!(f, "{name:?}, {shape:?} × {dtype}{}", if *is_trained { "" } else { ", frozen" })
    }
}

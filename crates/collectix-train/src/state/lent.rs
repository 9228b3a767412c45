//! The state of a program that uses the [`Synchronizer`](crate::Synchronizer) directly.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::iter::zip;
use std::mem::take;

use safetensors::Dtype;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Array, Context, Holder, OptimizerState, stored_dtype};
use crate::error::refuse;
use crate::large_vec::LargeVec;
use crate::parameter::{Spec, check_counts};
use crate::{Piece, Result, Values, values};

/// A program's weights and optimiser, lent to [`next_step`](crate::Synchronizer::next_step) or
/// [`save`](crate::Synchronizer::save). Making one copies nothing.
///
/// ```
/// use std::collections::HashMap;
///
/// let mut weights = vec![vec![0.0_f32; 6], vec![0.0; 2]];
/// let (mut velocities, mut learning_rate) = (HashMap::new(), 0.1_f32);
///
/// let state = collectix_train::State::new(&mut weights)
///     .optimizer("velocity", &mut velocities)
///     .value("learning_rate", &mut learning_rate);
/// ```
#[must_use]
pub struct State<'a> {
    weights: Vec<Box<dyn Values + 'a>>,
    tensors: Vec<(String, &'a mut HashMap<Piece, Vec<f32>>)>,
    values: Vec<(String, &'a mut dyn Value)>,
}

impl<'a> State<'a> {
    /// `weights` has all parameters, in their order.
    pub fn new<V: Values + 'a>(weights: impl IntoIterator<Item = V>) -> Self {
        let weights = weights.into_iter().map(|weights| Box::new(weights) as _).collect();
        Self { weights, tensors: Vec::new(), values: Vec::new() }
    }

    /// Adds something that the optimiser keeps for each weight, such as a momentum, by the [`Piece`]s of
    /// [`gradients`](crate::Synchronizer::gradients). Start a piece that has no entry at zero. The name may not
    /// contain a `/`.
    ///
    /// When the state is loaded or divided anew among the ranks, the whole map is replaced.
    pub fn optimizer(mut self, name: impl Into<String>, pieces: &'a mut HashMap<Piece, Vec<f32>>) -> Self {
        self.tensors.push((name.into(), pieces));
        self
    }

    /// Adds a value that is the same on every rank, such as a learning rate or the position of a data loader.
    /// Keep it small, since it is encoded on the polling thread.
    pub fn value<T: Serialize + DeserializeOwned + Send>(
        mut self,
        name: impl Into<String>,
        value: &'a mut T,
    ) -> Self {
        self.values.push((name.into(), value));
        self
    }

    pub(crate) fn check(&self, call: &str, specs: &[Spec]) -> Result<()> {
        check_counts(call, &self.weights, specs)?;
        if let Some((name, _)) = self.tensors.iter().find(|(name, _)| name.contains('/')) {
            refuse!("{call}: the name {name:?} of the optimiser's state may not contain a `/`");
        }
        let names = self.names();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            refuse!("{call}: two parts of the state are named {:?}", pair[0]);
        }
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        let (tensors, values) = (self.tensors.iter(), self.values.iter());
        let mut names =
            Vec::from_iter(tensors.map(|(name, _)| &**name).chain(values.map(|(name, _)| &**name)));
        names.sort_unstable();
        names
    }
}

impl Holder for State<'_> {
    fn contents(&self) -> Vec<String> {
        self.names().into_iter().map(String::from).collect()
    }

    async fn read_weights(&mut self, parameters: &[usize], context: &mut Context<'_>) -> Result<Vec<Array>> {
        let mut arrays = Vec::new();
        for &parameter in parameters {
            let (weights, spec) = (&mut self.weights[parameter], &context.specs[parameter]);
            arrays.push(copy(weights, stored_dtype(&spec.dtype)?, spec.shape.clone(), context).await?);
        }
        Ok(arrays)
    }

    async fn write_weights(
        &mut self,
        parameters: &[usize],
        arrays: Vec<Array>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        for (&parameter, array) in zip(parameters, arrays) {
            let widened = LargeVec::from(context.convert(array.len(), move || array.to_f32()).await??);
            values::write(&mut self.weights[parameter], &widened, context.pacer).await?;
        }
        Ok(())
    }

    async fn read_optimizer(&mut self, context: &mut Context<'_>) -> Result<OptimizerState> {
        let mut state = OptimizerState::default();
        for (name, pieces) in &mut self.tensors {
            for piece in context.pieces {
                let Some(numbers) = pieces.get_mut(piece) else { continue };
                let (spec, len) = (&context.specs[piece.parameter()], numbers.len());
                if len != piece.range().len() {
                    refuse!(
                        "the optimiser's {name:?} has {len} numbers for the weights {:?} of {spec}",
                        piece.range()
                    );
                }
                let shape = if len == spec.len() { spec.shape.clone() } else { vec![len] };
                state.add(piece, name, copy(numbers, Dtype::F32, shape, context).await?);
            }
        }
        for (name, value) in &self.values {
            state.values.insert(name.clone(), value.read()?);
        }
        Ok(state)
    }

    async fn write_optimizer(&mut self, state: OptimizerState, context: &mut Context<'_>) -> Result<()> {
        for (name, value) in &mut self.values {
            value.write(name, &state.values)?;
        }
        let pieces = context.pieces_by_start();
        for (name, target) in &mut self.tensors {
            collectix::dispose(take(&mut **target));
            for (parameter, run) in state.all_runs().filter(|(_, run)| run.name == *name) {
                let (piece, array) = (pieces[&(parameter, run.start)].clone(), run.array.clone());
                target.insert(piece, context.convert(array.len(), move || array.to_f32()).await??);
            }
        }
        Ok(())
    }
}

async fn copy(
    source: &mut impl Values,
    dtype: Dtype,
    shape: Vec<usize>,
    context: &mut Context<'_>,
) -> Result<Array> {
    let mut widened = LargeVec::zeroed(source.element_count(), context.group).await?;
    values::read(source, 0, &mut widened, context.pacer).await?;
    context.convert(widened.len(), move || Array::from_f32(dtype, shape, &widened)).await
}

/// A value whose type is forgotten.
trait Value: Send {
    fn read(&self) -> Result<Array>;
    fn write(&mut self, name: &str, values: &BTreeMap<String, Array>) -> Result<()>;
}

impl<T: Serialize + DeserializeOwned + Send> Value for T {
    fn read(&self) -> Result<Array> {
        Array::from_value(self)
    }

    fn write(&mut self, name: &str, values: &BTreeMap<String, Array>) -> Result<()> {
        let Some(array) = values.get(name) else { refuse!("{name:?} was not saved as a value") };
        *self = array.to_value(name)?;
        Ok(())
    }
}

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("weights", &self.weights.len())
            .field("optimizer", &self.names())
            .finish()
    }
}

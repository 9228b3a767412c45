//! An optimiser's state, and how it is cut up and joined when the ranks' pieces change.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

use super::Array;
use crate::error::refuse;
use crate::layout::ModelLayout;
use crate::parameter::Spec;
use crate::{Piece, Result};

#[derive(Clone, Default)]
pub(crate) struct OptimizerState {
    /// The tensors, by the parameter that they belong to.
    pub runs: BTreeMap<usize, Vec<Run>>,
    /// Single numbers that belong to a parameter, such as how often it was updated, by parameter and name.
    pub scalars: BTreeMap<usize, BTreeMap<String, Array>>,
    /// What belongs to no parameter, and is the same on every rank.
    pub values: BTreeMap<String, Array>,
}

/// One of the tensors that an optimiser keeps for a parameter, or if it is sharded, consecutive elements of that tensor.
#[derive(Clone)]
pub(crate) struct Run {
    pub name: String,
    pub start: usize,
    pub array: Array,
}

impl Run {
    fn range(&self) -> Range<usize> {
        self.start..self.start + self.array.len()
    }

    /// The elements that lie in `range`. There may be none.
    fn within(&self, range: &Range<usize>) -> Self {
        let own = self.range();
        let [start, end] = [range.start, range.end].map(|bound| bound.clamp(own.start, own.end));
        Self { name: self.name.clone(), start, array: self.array.slice(start - own.start..end - own.start) }
    }
}

impl OptimizerState {
    pub fn add(&mut self, piece: &Piece, name: &str, array: Array) {
        let run = Run { name: name.into(), start: piece.range().start, array };
        self.runs.entry(piece.parameter()).or_default().push(run);
    }

    /// Every run, with its parameter.
    pub fn all_runs(&self) -> impl Iterator<Item = (usize, &Run)> {
        self.runs.iter().flat_map(|(&parameter, runs)| runs.iter().map(move |run| (parameter, run)))
    }

    /// Leaves out the state of parameters that have been frozen since it was saved.
    pub fn of_trained(mut self, layout: &ModelLayout) -> Self {
        let is_trained =
            |parameter: usize| layout.specs[parameter].is_trained && layout.specs[parameter].len() > 0;
        self.runs.retain(|&parameter, _| is_trained(parameter));
        self.scalars.retain(|&parameter, _| is_trained(parameter));
        self
    }

    /// Fails unless every run has one element for each weight of one of `pieces`, as sharding needs.
    pub fn check_shardable(&self, pieces: &[Piece], specs: &[Spec]) -> Result<()> {
        let ends = pieces.iter().map(|piece| ((piece.parameter(), piece.range().start), piece.range().end));
        let ends = BTreeMap::from_iter(ends);
        for (parameter, run) in self.all_runs() {
            if ends.get(&(parameter, run.start)).is_some_and(|&end| end != run.range().end) {
                let (name, owner) = (&run.name, &specs[parameter].name);
                refuse!(
                    "the optimiser's {name:?} of {owner:?} is not one number for each weight, so it cannot be sharded"
                );
            }
        }
        Ok(())
    }

    /// What the owner of `pieces` needs, with no copy. Runs that become empty are kept, so that the owner learns
    /// the name and type of a tensor even if its own part of that is lost.
    pub fn cut(&self, pieces: &[Piece]) -> Self {
        let mut cut = Self::default();
        for piece in pieces {
            let parameter = piece.parameter();
            if let Some(runs) = self.runs.get(&parameter) {
                cut.runs
                    .entry(parameter)
                    .or_default()
                    .extend(runs.iter().map(|run| run.within(&piece.range())));
            }
            cut.scalars.extend(self.scalars.get(&parameter).map(|scalars| (parameter, scalars.clone())));
        }
        cut
    }

    /// Adds another rank's part.
    pub fn merge(&mut self, other: Self) {
        for (parameter, runs) in other.runs {
            self.runs.entry(parameter).or_default().extend(runs);
        }
        for (parameter, scalars) in other.scalars {
            scalars.into_iter().for_each(|(name, scalar)| self.add_scalar(parameter, name, scalar));
        }
    }

    /// A piece that started afresh has counted fewer updates than the rest of its parameter. The higher count is kept.
    pub fn add_scalar(&mut self, parameter: usize, name: String, scalar: Array) {
        let count = |scalar: &Array| match scalar.dtype {
            Dtype::U64 | Dtype::I64 => scalar.bytes.first_chunk().map(|&bytes| i64::from_le_bytes(bytes)),
            _ => None,
        };
        let scalars = self.scalars.entry(parameter).or_default();
        if scalars.get(&name).is_none_or(|old| count(old) < count(&scalar)) {
            scalars.insert(name, scalar);
        }
    }

    /// Copies the runs together, so that each covers one of `pieces`. Elements that no run has are zero.
    pub fn join(mut self, pieces: &[Piece], specs: &[Spec]) -> Self {
        let parts = std::mem::take(&mut self.runs);
        for piece in pieces {
            let (range, spec) = (piece.range(), &specs[piece.parameter()]);
            let mut joined = BTreeMap::new();
            for run in parts.get(&piece.parameter()).into_iter().flatten() {
                let Run { start, array, .. } = run.within(&range);
                let zeros = || (array.dtype, vec![0; array.byte_range(0..range.len()).len()]);
                let (_, bytes) = joined.entry(&run.name).or_insert_with(zeros);
                if array.len() > 0 {
                    let offset = start - range.start;
                    bytes[array.byte_range(offset..offset + array.len())].copy_from_slice(&array.bytes);
                }
            }
            let shape = if range.len() == spec.len() { spec.shape.clone() } else { vec![range.len()] };
            for (name, (dtype, bytes)) in joined {
                self.add(piece, name, Array::new(dtype, shape.clone(), bytes));
            }
        }
        self
    }
}

//! The check that all ranks are about to train the same thing. Every rank gets the same result.

use std::collections::HashSet;
use std::iter::zip;

use collectix::Group;
use serde::{Deserialize, Serialize};

use crate::elastic::world_ranks;
use crate::parameter::Spec;
use crate::state::stored_dtype;
use crate::{Error, Options, Result};

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    specs: Vec<Spec>,
    options: Vec<String>,
}

#[derive(Serialize, Deserialize)]
enum CheckResult {
    Differs(String),
    Invalid(String),
}

impl Manifest {
    pub fn new(specs: &[Spec], options: &Options) -> Self {
        Self { specs: specs.to_vec(), options: options.describe() }
    }

    /// Adds the names of what the optimiser keeps.
    pub fn with_optimizer(mut self, contents: Vec<String>) -> Self {
        self.options.push(format!("an optimiser that keeps [{}]", contents.join(", ")));
        self
    }

    /// Returns the ranks that differ from `root` or have a `problem`, each with its error.
    pub async fn compare(
        &self,
        group: &Group,
        root: usize,
        problem: Option<String>,
    ) -> Result<Vec<(usize, Error)>> {
        let ranks = world_ranks(group);
        let model = group.broadcast_value(Some(self), root).await?;
        let result = (self.difference(ranks[group.rank()], &model, ranks[root]).map(CheckResult::Differs))
            .or(problem.map(CheckResult::Invalid));

        let results = group.all_gather_value(&result).await?;
        let error = |rank: usize, result| match result {
            CheckResult::Differs(difference) => Error::Mismatch { rank, difference },
            CheckResult::Invalid(problem) => cannot_train(rank, &problem),
        };
        let faults = results.into_iter().enumerate();
        let mut faults =
            Vec::from_iter(faults.filter_map(|(rank, result)| Some((rank, error(ranks[rank], result?)))));
        // A difference comes first, as it may be the cause of a problem.
        faults.sort_by_key(|(_, error)| !matches!(error, Error::Mismatch { .. }));
        Ok(faults)
    }

    fn difference(&self, rank: usize, other: &Self, other_rank: usize) -> Option<String> {
        let contrast = |what: &str, own: &str, others: &str| {
            format!("{what}\n  rank {other_rank} has {others}\n  rank {rank} has {own}")
        };
        let count = self.specs.len().max(other.specs.len());
        if let Some(index) = (0..count).find(|&index| self.specs.get(index) != other.specs.get(index)) {
            let [own, others] = [&self.specs, &other.specs].map(|specs| {
                specs.get(index).map_or(format!("none, of {} in all", specs.len()), Spec::to_string)
            });
            return Some(contrast(&format!("parameter {index} differs"), &own, &others));
        }
        let (own, others) = zip(&self.options, &other.options).find(|(own, others)| own != others)?;
        Some(contrast("the options differ", own, others))
    }
}

/// Checks the ranks at the start. `problem` is something that the caller has found wrong on this rank.
///
/// An elastic rank checks only itself here, since the others are compared with it when they first meet.
pub(crate) async fn check(
    group: &Group,
    specs: &[Spec],
    options: &Options,
    problem: Option<String>,
) -> Result<()> {
    let problem = problem.or_else(|| first_problem(specs, options, group.size()));
    let error = match options.elastic {
        Some(_) => problem.map(|problem| cannot_train(world_ranks(group)[group.rank()], &problem)),
        None => Manifest::new(specs, options)
            .compare(group, 0, problem)
            .await?
            .into_iter()
            .next()
            .map(|(_, error)| error),
    };
    error.map_or(Ok(()), Err)
}

fn cannot_train(rank: usize, problem: &str) -> Error {
    Error::InvalidArgument(format!("rank {rank} cannot train: {problem}"))
}

fn first_problem(specs: &[Spec], options: &Options, size: usize) -> Option<String> {
    let mut names = HashSet::new();
    if let Some(spec) = specs.iter().find(|spec| !names.insert(&spec.name)) {
        return Some(format!("two parameters are named {:?}", spec.name));
    }
    if let Some(spec) = specs.iter().find(|spec| spec.is_trained && !spec.fits_f32()) {
        return Some(format!("gradients are averaged in f32, which cannot hold those of {spec}"));
    }
    if !specs.iter().any(|spec| spec.is_trained) {
        return Some("the model has no trainable parameter".into());
    }
    let unstorable = specs.iter().find_map(|spec| Some((spec, stored_dtype(&spec.dtype).err()?)));
    if let Some((spec, error)) = unstorable.filter(|_| options.moves_state()) {
        return Some(format!("{error}, and the model has {spec}"));
    }
    options.problem(size)
}

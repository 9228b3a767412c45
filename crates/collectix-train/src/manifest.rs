//! The check that all ranks are about to train the same thing. Every rank gets the same result.

use std::collections::HashSet;
use std::iter::zip;

use collectix::Group;
use serde::{Deserialize, Serialize};

use crate::elastic::world_ranks;
use crate::error::refuse;
use crate::parameter::Spec;
use crate::{Error, Options, Result};

#[derive(Serialize, Deserialize)]
struct Manifest {
    specs: Vec<Spec>,
    options: Vec<String>,
}

#[derive(Serialize, Deserialize)]
enum CheckResult {
    Valid,
    Differs(String),
    Invalid(String),
}

/// `problem` is something that the caller has found wrong on this rank. Every rank then fails with it.
pub(crate) async fn check(
    group: &Group,
    specs: &[Spec],
    options: &Options,
    problem: Option<String>,
) -> Result<()> {
    let ranks = world_ranks(group);
    let own = Manifest { specs: specs.to_vec(), options: options.describe() };
    let first = group.broadcast_value(Some(&own), 0).await?;

    let result = (own.difference(ranks[group.rank()], &first, ranks[0]).map(CheckResult::Differs))
        .or_else(|| problem.or_else(|| first_problem(specs, options)).map(CheckResult::Invalid))
        .unwrap_or(CheckResult::Valid);
    let results = group.all_gather_value(&result).await?;

    // A difference comes first, as it may be the cause of a problem.
    let faults = zip(ranks, results).filter(|(_, result)| !matches!(result, CheckResult::Valid));
    match faults.min_by_key(|(_, result)| matches!(result, CheckResult::Invalid(_))) {
        Some((rank, CheckResult::Differs(difference))) => Err(Error::Mismatch { rank, difference }),
        Some((rank, CheckResult::Invalid(problem))) => refuse!("rank {rank} cannot train: {problem}"),
        Some((_, CheckResult::Valid)) | None => Ok(()),
    }
}

impl Manifest {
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

fn first_problem(specs: &[Spec], options: &Options) -> Option<String> {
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
    let limit = options.clip_norm.filter(|limit| limit.is_nan() || *limit <= 0.0)?;
    Some(format!("clip_norm is {limit}, and must be above zero"))
}

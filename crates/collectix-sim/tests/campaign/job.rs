//! A rank's program: the manual's recovery loop, which keeps a history of what it was told.

use std::time::Duration;

use collectix::{Error, ErrorKind, Group, Result};
use collectix_sim::{compute, inject, now};

use crate::calls;
use crate::scenario::Scenario;

#[derive(Default)]
pub struct History {
    pub decisions: Vec<Decision>,
    pub errors: Vec<(Duration, Error)>,
    pub was_excluded: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Commit,
    Retry,
    Members(Vec<usize>),
}

impl History {
    pub fn has_shrunk(&self) -> bool {
        self.decisions.iter().any(|decision| matches!(decision, Decision::Members(_)))
    }
}

pub async fn run(group: Group, scenario: &Scenario) -> History {
    let mut history = History::default();
    if let Err(error) = train(group, scenario, &mut history).await {
        assert_eq!(error.kind(), ErrorKind::Excluded, "{error}");
        history.errors.push((now(), error));
        history.was_excluded = true;
    }
    history
}

async fn train(mut group: Group, scenario: &Scenario, history: &mut History) -> Result<()> {
    let (me, mut points, mut done) = (group.rank(), 0.., 0);
    let mut reach_point = async || {
        let here = (me, points.next().unwrap());
        for planned in scenario.faults.iter().filter(|planned| planned.trigger == here) {
            inject(planned.fault.clone()).await;
        }
    };
    while let Some(step) = scenario.steps.get(done) {
        compute(step.skew * ((me + step.choice) % 4) as u32 / 3).await;
        reach_point().await;
        let outcome = calls::run(&group, step, history.decisions.len() as u64).await;
        let has_succeeded = outcome.is_ok();
        history.errors.extend(outcome.err().map(|error| (now(), error)));
        if !has_succeeded && scenario.aborts {
            group.abort();
        }

        reach_point().await;
        if scenario.shrinks_aside {
            group.new_group(&[group.rank()]).await?.shrink().await?;
        }
        let voters = group.with_timeout(scenario.vote_timeout);
        if voters.agree(has_succeeded).await? {
            assert!(has_succeeded, "a step was agreed against this rank's vote");
            history.decisions.push(Decision::Commit);
            done += 1;
            continue;
        }
        history.decisions.push(Decision::Retry);
        reach_point().await;
        group = voters.shrink().await?.with_timeout(scenario.timeout);
        history
            .decisions
            .push(Decision::Members((0..group.size()).flat_map(|rank| group.world_rank(rank)).collect()));
    }
    Ok(())
}

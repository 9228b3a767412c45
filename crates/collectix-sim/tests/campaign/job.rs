//! A rank's program: the manual's recovery loop, which keeps a history of what it was told.

use std::collections::BTreeMap;
use std::time::Duration;

use collectix::{Error, ErrorKind, Group, ReduceOp, Result};
use collectix_sim::{Fault, compute, inject, now};

use crate::calls;
use crate::scenario::{GROWTH_POINTS, Scenario};

#[derive(Default)]
pub struct History {
    /// The process's rank in the world.
    pub rank: usize,
    /// By the group's epoch, and then in their order within that group.
    pub decisions: BTreeMap<(u32, u32), Decision>,
    pub errors: Vec<(Duration, Error)>,
    pub was_excluded: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// The step of this number.
    Commit(usize),
    Retry,
    Admit(bool),
    Members(Vec<usize>),
}

impl History {
    pub fn has_regrouped(&self) -> bool {
        self.decisions.values().any(|decision| matches!(decision, Decision::Members(_)))
    }

    /// Where the next decision of the present group goes.
    fn next(&self) -> (u32, u32) {
        self.decisions.last_key_value().map_or((0, 1), |(&(epoch, index), _)| (epoch, index + 1))
    }

    fn push(&mut self, decision: Decision) {
        self.decisions.insert(self.next(), decision);
    }

    fn note_members(&mut self, group: &Group) {
        let groups = group.flight_record().groups.into_iter();
        let epoch = groups.filter_map(|group| group.id.strip_prefix("0.")?.parse().ok()).max().unwrap();
        let members = (0..group.size()).flat_map(|rank| group.world_rank(rank)).collect();
        assert!(self.decisions.insert((epoch, 0), Decision::Members(members)).is_none());
    }
}

pub async fn run(group: Group, scenario: &Scenario) -> History {
    let mut history = History { rank: group.world_rank(group.rank()).unwrap(), ..History::default() };
    if let Err(error) = train(group, scenario, &mut history).await {
        assert_eq!(error.kind(), ErrorKind::Excluded, "{error}");
        history.errors.push((now(), error));
        history.was_excluded = true;
        if scenario.grows && history.rank < scenario.ranks {
            let moment = Duration::from_millis(1);
            inject(Fault::crash(history.rank).at(moment).lasting(moment)).await;
        }
    }
    history
}

async fn train(mut group: Group, scenario: &Scenario, history: &mut History) -> Result<()> {
    let (me, mut points, mut growths, mut done) = (history.rank, 0.., GROWTH_POINTS.., 0);
    let reach_point = async |point: Option<usize>| {
        for planned in scenario.faults.iter().filter(|planned| planned.trigger == (me, point.unwrap())) {
            inject(planned.fault.clone()).await;
        }
    };
    // Whether some member may not know which step is next.
    let mut has_newcomers = group.is_newcomer();
    if has_newcomers {
        history.note_members(&group);
    }
    while let Some(step) = scenario.steps.get(done) {
        compute(step.skew * ((me + step.choice) % 4) as u32 / 3).await;
        reach_point(points.next()).await;
        let (epoch, index) = history.next();
        let outcome = async {
            let mut step = [done as u64];
            if has_newcomers {
                step = group.all_reduce(step, ReduceOp::Max).await?;
            }
            let step = step[0] as usize;
            calls::run(&group, &scenario.steps[step], u64::from(epoch << 8 | index)).await.map(|()| step)
        };
        let taken = outcome.await.map_err(|error| history.errors.push((now(), error))).ok();
        if taken.is_none() && scenario.aborts {
            group.abort();
        }

        reach_point(points.next()).await;
        if scenario.shrinks_aside {
            group.new_group(&[group.rank()]).await?.shrink().await?;
        }
        let voters = group.with_timeout(scenario.vote_timeout);
        if voters.agree(taken.is_some()).await? {
            let step = taken.expect("a step was agreed against this rank's vote");
            history.push(Decision::Commit(step));
            (done, has_newcomers) = (step + 1, false);
            if !scenario.grows || done == scenario.steps.len() {
                continue;
            }
            let admits = !voters.agree(group.newcomers_waiting() == 0).await?;
            history.push(Decision::Admit(admits));
            if !admits {
                continue;
            }
        } else {
            history.push(Decision::Retry);
            reach_point(points.next()).await;
        }
        let regrouped = if scenario.grows {
            reach_point(growths.next()).await;
            match voters.grow_to(scenario.least..=scenario.ranks).await {
                Err(error) if error.kind() == ErrorKind::Timeout => voters.shrink().await,
                grown => grown,
            }
        } else {
            voters.shrink().await
        };
        (group, has_newcomers) = (regrouped?.with_timeout(scenario.timeout), scenario.grows);
        history.note_members(&group);
    }
    Ok(())
}

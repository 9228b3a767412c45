//! The promises that hold across the ranks of a job that has ended.

use std::fmt::Write;

use collectix::ErrorKind::{Aborted, Excluded, PeerLost, Timeout};
use collectix_sim::Report;

use crate::job::History;
use crate::scenario::{Scenario, Severity};

pub fn judge(scenario: &Scenario, report: &Report<History>) -> Result<(), String> {
    let Some(mut why) = broken_promise(scenario, report) else { return Ok(()) };
    for (rank, History { decisions, errors, .. }) in report.survivors() {
        _ = write!(why, "\n  rank {rank}: {decisions:?}");
        errors.iter().for_each(|(at, error)| _ = write!(why, "\n    {at:.4?} {error}"));
    }
    Err(why)
}

fn broken_promise(scenario: &Scenario, report: &Report<History>) -> Option<String> {
    let longest = report.survivors().map(|(_, history)| &history.decisions).max_by_key(|all| all.len())?;
    let is_victim = |rank| {
        scenario
            .faults
            .iter()
            .any(|planned| planned.severity > Severity::Delay && planned.victims.contains(&rank))
    };
    let has_sound_majority =
        2 * (0..scenario.ranks).filter(|&rank| !is_victim(rank)).count() > scenario.ranks;
    let possible: &[_] = match scenario.worst_severity() {
        Severity::Delay => &[],
        // Delays may have kept the survivors out of touch for a whole timeout before the majority died.
        Severity::Crash if !has_sound_majority && report.elapsed() >= scenario.timeout => {
            &[PeerLost, Aborted, Excluded]
        }
        Severity::Crash => &[PeerLost, Aborted],
        Severity::Silence => &[PeerLost, Aborted, Timeout, Excluded],
    };
    report.survivors().find_map(|(rank, history)| {
        let broken = if !longest.starts_with(&history.decisions) {
            "was told something else than the others: the group has split"
        } else if history.errors.iter().any(|(_, error)| !possible.contains(&error.kind())) {
            "got an error that no fault explains"
        } else if history.errors.iter().any(|(_, error)| error.ranks().is_empty()) {
            "got an error that names no rank"
        } else if history.was_excluded && has_sound_majority && !is_victim(rank) {
            "was left out, though it is of a majority that no fault touched"
        } else {
            return None;
        };
        Some(format!("rank {rank} {broken}"))
    })
}

//! The text that `inspect` prints: the dumps at hand, the groups in trouble, and the stragglers.

use std::fmt;

use super::Job;
use super::diagnosis::Diagnosis;
use super::format::{abridged, counted, time};
use super::ranks::Ranks;
use super::straggler::Stragglers;

/// One lost rank can stall hundreds of groups, which then all tell the same story.
const GROUPS_IN_FULL: usize = 4;

pub struct Report<'a>(pub &'a Job<'a>);

impl Report<'_> {
    fn write_dumps(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Job { id, world_size, dumps, .. } = self.0;
        let newcomers = dumps.range(world_size..).count();
        write!(f, "job {id}: dumps from {} of {}", dumps.len() - newcomers, counted(*world_size, "rank"))?;
        if newcomers > 0 {
            write!(f, " and from {}", counted(newcomers, "newcomer"))?;
        }
        // Dumps from different moments can disagree with nothing wrong, so the reader should know.
        let times = || dumps.values().map(|dump| dump.written_ns);
        match times().max().zip(times().min()) {
            Some((last, first)) if last > first => writeln!(f, ", written within {}", time(last - first))?,
            _ => writeln!(f)?,
        }
        let missing = Ranks::all(*world_size).without(dumps);
        if missing.is_empty() { Ok(()) } else { writeln!(f, "no dump from {missing}") }
    }

    fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = &self.0.groups;
        let mut diagnoses: Vec<_> =
            groups.iter().filter_map(|group| Diagnosis::find(self.0, group)).collect();
        diagnoses.sort_by_key(|diagnosis| !diagnosis.has_fault());
        let (shown, rest) = diagnoses.split_at(diagnoses.len().min(GROUPS_IN_FULL));
        shown.iter().try_for_each(|diagnosis| write!(f, "\n{diagnosis}"))?;
        if !rest.is_empty() {
            writeln!(f, "\nalso failed or unfinished: {}", abridged(rest.iter().map(|rest| rest.group)))?;
            let culprits: Ranks = rest.iter().flat_map(Diagnosis::culprits).collect();
            if !culprits.is_empty() {
                writeln!(f, "  their faults blame {culprits}")?;
            }
        }
        match groups.len() - diagnoses.len() {
            0 => Ok(()),
            healthy => {
                let noun = if diagnoses.is_empty() { "group" } else { "other group" };
                writeln!(f, "\nno fault and no unfinished call in {}", counted(healthy, noun))
            }
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_dumps(f)?;
        self.write_groups(f)?;
        write!(f, "\n{}", Stragglers::find(&self.0.groups))
    }
}

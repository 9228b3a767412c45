//! Shows that the interleaving of a rank's two lanes cannot matter.
//!
//! Each send has two extremes: it runs as soon as its lane's dependencies allow, or just before the
//! first write that waits for it. If no write in between touches what it reads, it sends the same
//! values at both extremes and at every point between them.

use super::flaw::{Flaw, Position, Violation};
use crate::plan::{Chunks, Dependency, Schedule};

pub fn check(schedules: &[Schedule]) -> Result<(), Flaw> {
    for (rank, Schedule { sends, writes, .. }) in schedules.iter().enumerate() {
        let read = sends.iter().map(|(send, dependency)| (&send.from.chunks, *dependency));
        let written = writes.iter().map(|(write, dependency)| (&write.target().chunks, *dependency));
        let (read, written): (Vec<_>, Vec<_>) = (read.collect(), written.collect());
        let writes_before = steps_awaited(&read, &written)
            .map_err(|send| Violation::BadDependency.at(rank, Position::Send(send)))?;
        let sends_before = steps_awaited(&written, &read)
            .map_err(|write| Violation::BadDependency.at(rank, Position::Write(write)))?;

        for (index, (send, _)) in sends.iter().enumerate() {
            let (earliest, latest) =
                (writes_before[index], sends_before.partition_point(|&sent| sent <= index));
            if let Some(write) =
                (earliest..latest).find(|&write| writes[write].0.target().overlaps(&send.from))
            {
                return Err(Violation::Race(write).at(rank, Position::Send(index)));
            }
        }
    }
    Ok(())
}

/// For each step of `lane`, how many steps of the `other` lane are sure to precede it, if only
/// element by element. Fails with the index of a step whose dependency makes no sense.
fn steps_awaited(
    lane: &[(&Chunks, Dependency)],
    other: &[(&Chunks, Dependency)],
) -> Result<Vec<usize>, usize> {
    let mut awaited = 0;
    let count = |(index, &(chunks, dependency)): (usize, &(&Chunks, Dependency))| {
        let sound = match dependency {
            Dependency::None => true,
            Dependency::After(step) => step < other.len(),
            Dependency::Trailing(step) => other.get(step).is_some_and(|&(trailed, _)| trailed == chunks),
        };
        awaited = awaited.max(dependency.steps());
        if sound { Ok(awaited) } else { Err(index) }
    };
    lane.iter().enumerate().map(count).collect()
}

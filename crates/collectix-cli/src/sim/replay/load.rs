//! Reads the files of a recorded job from a folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use collectix_core::fault::name_ranks;
use collectix_core::recording::{self, EXTENSION, Event, Header};

use crate::text::printable;
use crate::{Outcome, output};

/// The events of each rank of the job that started last, and how many other jobs the folder has.
pub fn newest_job(folder: &Path) -> Outcome<(Vec<Vec<Event>>, usize)> {
    let mut jobs = BTreeMap::<String, BTreeMap<usize, (Header, Vec<Event>)>>::new();
    for entry in fs::read_dir(folder).map_err(|error| output::named(folder, &error))? {
        let path = entry?.path();
        // macOS leaves a hidden companion beside each file that it copies.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.contains("-rank-") && name.ends_with(EXTENSION) && !name.starts_with('.') {
            let bytes = fs::read(&path).map_err(|error| output::named(&path, &error))?;
            let named = |why: String| printable(&format!("{}: {why}", path.display()));
            let (header, events) = recording::read(&bytes).map_err(named)?;
            jobs.entry(header.job.clone()).or_default().insert(header.rank, (header, events));
        }
    }
    let (others, folder) = (jobs.len().saturating_sub(1), printable(&folder.display().to_string()));
    let newest =
        jobs.into_values().max_by_key(|ranks| ranks.values().map(|(header, _)| header.started_ns).min());
    let ranks =
        newest.ok_or(format!("{folder} has no recorded job; run one with COLLECTIX_RECORD={folder}"))?;

    let size = ranks.values().map(|(header, _)| header.world_size).max().unwrap_or(0);
    if !(1..=collectix::driver::MAX_RANKS).contains(&size) {
        return Err(
            format!("{folder}: the recording is damaged: it says that the job had {size} ranks").into()
        );
    }
    let missing = Vec::from_iter((0..size).filter(|rank| !ranks.contains_key(rank)));
    if !missing.is_empty() {
        let missing = name_ranks(&missing);
        return Err(format!("{folder} has no file of {missing}; copy the files of all hosts into it").into());
    }
    Ok((ranks.into_values().take(size).map(|(_, events)| events).collect(), others))
}

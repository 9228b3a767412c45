//! Finds and reads the dumps. Every file that is skipped is reported.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use collectix_core::dump::Dump;

use super::format::{abridged, write_abridged};
use crate::Outcome;

/// Far more than a flight record needs, yet little enough that reading a checkpoint by mistake does no harm.
const MAX_MIB: u64 = 256;

/// The files that were left out, by the reason.
#[derive(Default)]
pub struct Skipped(BTreeMap<String, Vec<PathBuf>>);

/// The latest dump of each rank of the job that wrote last. Other jobs are no error, because a rank
/// that is killed leaves the file of an earlier run in place.
pub fn latest_job(paths: &[PathBuf]) -> (BTreeMap<usize, Dump>, Skipped) {
    let mut skipped = Skipped::default();
    let mut files = BTreeSet::new();
    for path in paths {
        match expand(path) {
            Ok(more) => files.extend(more),
            Err(why) => skipped.add(path.clone(), why),
        }
    }
    let mut found = Vec::new();
    for path in files {
        match read(&path) {
            Ok(dump) => found.push((path, dump)),
            Err(why) => skipped.add(path, why),
        }
    }

    found.sort_by_key(|(_, dump)| dump.written_ns);
    let mut dumps = BTreeMap::<usize, Dump>::new();
    for (path, dump) in found.into_iter().rev() {
        match dumps.values().next() {
            Some(Dump { job, .. }) if *job != dump.job => {
                skipped.add(path, format!("from job {}, which is older than job {job}", dump.job));
            }
            Some(Dump { world_size, .. }) if *world_size != dump.world_size => {
                skipped.add(path, format!("its world size is {}, not {world_size}", dump.world_size));
            }
            _ if dumps.contains_key(&dump.rank) => skipped.add(path, "the same rank has a later dump"),
            _ => drop(dumps.insert(dump.rank, dump)),
        }
    }
    (dumps, skipped)
}

fn expand(path: &Path) -> Outcome<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")));
    if files.is_empty() { Err("the directory holds no *.json file".into()) } else { Ok(files) }
}

pub fn read(path: &Path) -> Outcome<Dump> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_MIB << 20).read_to_end(&mut bytes)? as u64 == MAX_MIB << 20 {
        return Err(format!("at {MAX_MIB} MiB or more, it is too large for a flight record").into());
    }
    let dump = Dump::from_json(&bytes)?;
    // A process that has joined later has a rank beyond the job's first size.
    let is_listed =
        dump.groups.iter().flat_map(|group| &group.members).any(|members| members.contains(&dump.rank));
    if dump.rank >= dump.world_size && !is_listed {
        return Err(format!("it claims to be rank {} in a world of {}", dump.rank, dump.world_size).into());
    }
    Ok(dump)
}

impl Skipped {
    fn add(&mut self, path: PathBuf, why: impl fmt::Display) {
        self.0.entry(why.to_string()).or_default().push(path);
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.iter().map(|(why, paths)| {
            format!("skipped {}: {why}", abridged(paths.iter().map(|path| path.display())))
        });
        write_abridged(f, "collectix: ", lines)
    }
}

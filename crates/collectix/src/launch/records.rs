//! Gets the flight records of a job's ranks before they are signalled, and finds all its records afterwards.
//!
//! The launcher asks each rank as an observer. So a rank needs no signal handler, and its program's own is undisturbed.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use collectix_core::dump::Dump;
use futures::StreamExt;
use tokio::task::spawn_blocking;

use crate::telemetry::flight;
use crate::transport::observation::{Entry, Observer};

/// For how long a signal is held back at most. A stopped rank or a blocked disk uses all of it.
const COLLECT_LIMIT: Duration = Duration::from_millis(1500);
const RANKS_AT_ONCE: usize = 32;
/// A file's time may lag behind the clock by a tick of the kernel.
const CLOCK_SLACK: Duration = Duration::from_millis(20);

pub(super) struct Records {
    launch: String,
    started: SystemTime,
    /// The folders that ranks are known to write to, beyond the temporary ones.
    folders: BTreeSet<PathBuf>,
}

impl Records {
    /// `folder` is the one that the ranks' environment names.
    pub fn new(launch: String, folder: Option<PathBuf>) -> Self {
        Self { launch, started: SystemTime::now() - CLOCK_SLACK, folders: folder.into_iter().collect() }
    }

    /// Writes the record of each rank that is still running, where the rank itself would.
    pub async fn collect(&mut self) {
        let collect_all = async {
            let entries = self.running_ranks().await;
            self.folders.extend(entries.iter().filter_map(|entry| entry.dump_dir.clone()));
            futures::stream::iter(entries).map(collect_one).buffer_unordered(RANKS_AT_ONCE).count().await
        };
        _ = tokio::time::timeout(COLLECT_LIMIT, collect_all).await;
    }

    /// Whether some ranks are running, and none of them answers.
    pub async fn are_all_ranks_stopped(&self) -> bool {
        let entries = self.running_ranks().await;
        let answers = futures::stream::iter(&entries).map(async |entry| record_of(entry, 0).await.is_some());
        let any_answer = answers.buffer_unordered(RANKS_AT_ONCE).any(std::future::ready);
        !entries.is_empty() && tokio::time::timeout(COLLECT_LIMIT, any_answer).await != Ok(true)
    }

    async fn running_ranks(&self) -> Vec<Entry> {
        let entries = spawn_blocking(Entry::list).await.ok().and_then(Result::ok).unwrap_or_default();
        entries.into_iter().filter(|entry| entry.launch.as_ref() == Some(&self.launch)).collect()
    }

    /// The records that have been written since the job began.
    pub fn find(mut self) -> Vec<PathBuf> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let prefix = flight::folder_prefix(Some(&self.launch));
        let temporary =
            list(std::env::temp_dir()).filter(|it| it.file_name().to_string_lossy().starts_with(&prefix));
        self.folders.extend(temporary.map(|folder| folder.path()));
        let is_record = |file: &fs::DirEntry| {
            let name = file.file_name().to_string_lossy().into_owned();
            let is_new = file
                .metadata()
                .is_ok_and(|it| it.is_file() && it.modified().is_ok_and(|time| time >= self.started));
            is_new && name.starts_with("rank-") && name.ends_with(".json")
        };
        let files = self.folders.iter().filter_map(|folder| std::path::absolute(folder).ok()).flat_map(list);
        Vec::from_iter(BTreeSet::from_iter(files.filter(is_record).map(|file| file.path())))
    }
}

async fn collect_one(entry: Entry) -> Option<PathBuf> {
    let folder = entry.dump_dir.clone()?;
    let record = record_of(&entry, usize::MAX).await?;
    spawn_blocking(move || flight::write(&record, &folder, "collected")).await.ok()?.ok()
}

async fn record_of(entry: &Entry, recent: usize) -> Option<Dump> {
    Observer::of(entry).ok()?.record((entry.job, entry.rank), &entry.endpoint, recent).await.ok()
}

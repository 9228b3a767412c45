//! A folder of checkpoints. Every call here blocks, so all run on the worker.
//!
//! A file gets a checkpoint's name only when it is complete and on disk, and older checkpoints are removed only
//! after that. So whenever the process or the machine stops, the newest checkpoint is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::FileError;

const PREFIX: &str = "step-";
const SUFFIX: &str = ".safetensors";
const PARTIAL_SUFFIX: &str = ".partial";

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub fn path(&self, step: u64) -> PathBuf {
        self.0.join(format!("{PREFIX}{step:010}{SUFFIX}"))
    }

    /// The step of the newest checkpoint. This makes the folder, so that a bad path is found at the start.
    pub fn newest(&self) -> Result<Option<u64>, FileError> {
        let steps = fs::create_dir_all(&self.0).and_then(|()| self.steps());
        Ok(steps
            .map_err(|error| FileError::new(&self.0, format!("it cannot be used as a folder: {error}")))?
            .pop())
    }

    pub fn read(&self, step: u64) -> Result<Vec<u8>, FileError> {
        let path = self.path(step);
        fs::read(&path).map_err(|error| FileError::new(&path, format!("it cannot be read: {error}")))
    }

    /// Writes a checkpoint, and then removes older ones until `keep` are left.
    pub fn write(&self, step: u64, bytes: &[u8], keep: usize) -> Result<(), FileError> {
        let path = self.path(step);
        self.write_atomically(&path, bytes)
            .map_err(|error| FileError::new(&path, format!("it cannot be written: {error}")))?;
        let older = self.steps().unwrap_or_default().into_iter().rev().filter(|&older| older < step);
        older.skip(keep - 1).for_each(|older| remove(&self.path(older)));
        Ok(())
    }

    fn write_atomically(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        // A job has one writer at a time, so these were left by writers that died.
        for name in
            self.names()?.iter().filter(|name| name.starts_with(PREFIX) && name.ends_with(PARTIAL_SUFFIX))
        {
            remove(&self.0.join(name));
        }
        // The name is random, since a writer that the others have left behind may still be running.
        let mut partial = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(PARTIAL_SUFFIX)
            .make_in(&self.0, |path| File::create_new(path))?;
        partial.write_all(bytes)?;
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        // The new name must be on disk before an old one goes. Windows cannot open a folder, and journals its names.
        if cfg!(unix) {
            File::open(&self.0)?.sync_all().or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => Ok(()),
                _ => Err(error),
            })?;
        }
        Ok(())
    }

    /// The steps that have a checkpoint, oldest first.
    fn steps(&self) -> io::Result<Vec<u64>> {
        let step_of = |name: &String| {
            let step = name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.parse().ok()?;
            self.path(step).ends_with(name).then_some(step)
        };
        let mut steps = Vec::from_iter(self.names()?.iter().filter_map(step_of));
        steps.sort_unstable();
        Ok(steps)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.0)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

/// A file that stays only wastes room, so this is no reason to fail.
fn remove(path: &Path) {
    if let Err(error) = fs::remove_file(path) {
        tracing::warn!(path = %path.display(), %error, "an old checkpoint cannot be removed");
    }
}

//! Writes a rank's flight record to a file.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use collectix_core::dump::Dump;

use crate::progress::Engine;

/// Where flight records go when a group fails.
#[derive(Clone, Debug)]
pub(crate) enum DumpDir {
    Temporary,
    At(PathBuf),
    Nowhere,
}

/// What a flight record says of its job, and where it goes when a group fails.
#[derive(Clone, Default)]
pub(crate) struct FlightLog {
    job: String,
    world_size: usize,
    on_failure: Option<PathBuf>,
}

impl FlightLog {
    pub fn new(job: u64, world_size: usize, dir: DumpDir) -> Self {
        let job = format!("{job:016x}");
        let on_failure = match dir {
            DumpDir::Temporary => Some(std::env::temp_dir().join(format!("collectix-{job}"))),
            DumpDir::At(dir) => Some(dir),
            DumpDir::Nowhere => None,
        };
        Self { job, world_size, on_failure }
    }

    /// Returns the file, if there now is one.
    pub fn write_on_failure(&self, engine: &mut Engine) -> Option<PathBuf> {
        let dir = self.on_failure.as_ref()?;
        let warn = |error: &io::Error| tracing::warn!(target: "collectix", dir = %dir.display(), %error, "no flight record");
        self.write(engine, dir).inspect_err(warn).ok()
    }

    pub fn dump(&self, engine: &mut Engine, now_ns: u64) -> Dump {
        engine.dump(&self.job, self.world_size, now_ns)
    }

    pub fn write(&self, engine: &mut Engine, dir: &Path) -> io::Result<PathBuf> {
        let unix_ns = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let dump = self.dump(engine, unix_ns);
        let file = dir.join(format!("rank-{}.json", dump.rank));
        // A rank that is killed while writing must not leave half a record in place of a whole one.
        let partial = file.with_extension("partial");
        fs::create_dir_all(dir)?;
        fs::write(&partial, dump.to_json())?;
        fs::rename(partial, &file)?;
        Ok(file)
    }
}

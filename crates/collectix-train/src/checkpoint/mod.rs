//! Checkpoints on disk.

mod folder;
mod writer;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::folder::{Folder, Member};
pub(crate) use self::writer::Writer;
use crate::Error;

/// What went wrong with a file or a folder, in a form that one rank can send to the others.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileError {
    path: String,
    cause: String,
}

impl FileError {
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.display().to_string(), cause: cause.to_string() }
    }

    /// `rank` is the world rank that met the error.
    pub fn on_rank(self, rank: usize) -> Error {
        Error::Checkpoint { rank, path: PathBuf::from(self.path), cause: self.cause }
    }
}

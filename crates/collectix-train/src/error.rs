//! The one error type.

use std::fmt;
use std::path::PathBuf;

/// The result of anything that can fail here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Ranks in errors are ranks of the world.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A collective failed, and the error names the rank at fault.
    #[error(transparent)]
    Collective(#[from] collectix::Error),
    /// A rank's parameters or options differ from the first rank's. Every rank gets this error.
    #[error("the ranks cannot train together: {difference}")]
    #[non_exhaustive]
    Mismatch {
        /// The lowest rank that differs.
        rank: usize,
        /// Its first difference.
        difference: String,
    },
    /// An argument makes no sense, or a call came out of turn.
    #[error("{0}")]
    InvalidArgument(String),
    /// A device or a framework could not read or write a tensor.
    #[error(transparent)]
    Tensor(Box<dyn std::error::Error + Send + Sync>),
    /// A checkpoint could not be written, or cannot be loaded.
    #[error("checkpoint {} on rank {rank}: {cause}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The rank that wrote or read it.
        rank: usize,
        /// The file, or its folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// Only newcomers are left, and none of them can see a checkpoint.
    #[error(
        "every rank that had the state of training was lost before it could hand that over, and there is no checkpoint"
    )]
    StateLost,
}

impl Error {
    pub(crate) fn tensor(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Tensor(error.into())
    }
}

/// Readable, because this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Returns [`Error::InvalidArgument`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::InvalidArgument(format!($($message)*))) };
}
pub(crate) use refuse;

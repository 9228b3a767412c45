//! Why a job did not succeed.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

use crate::platform::process::Signal;

/// The first thing that went wrong in a [`Job`](super::Job).
///
/// ```
/// let failure = collectix::launch::Job::new(2, "no-such-program").run().unwrap_err();
/// assert!(failure.to_string().starts_with("rank 0 could not start `no-such-program`"));
/// assert_eq!((failure.rank(), failure.exit_code()), (Some(0), 127));
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub(super) Cause, pub(super) Aftermath);

#[derive(Debug, Default)]
pub(super) struct Aftermath {
    pub records: Vec<PathBuf>,
    /// Every rank exited with status 0, as a service does that shuts down on a signal.
    pub is_orderly: bool,
    /// The launcher has stopped ranks that were still running after another had failed.
    pub has_stopped_survivors: bool,
}

#[doc(hidden)]
impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self(cause, Aftermath::default())
    }
}

impl Failure {
    /// The rank at fault, if one was.
    pub fn rank(&self) -> Option<usize> {
        match self.0 {
            Cause::Start { rank, .. } | Cause::Ended { rank, .. } | Cause::Wait { rank, .. } => Some(rank),
            Cause::NoRanks | Cause::Nodes(_) | Cause::Setup(_) | Cause::Output(_) | Cause::Interrupted(_) => {
                None
            }
        }
    }

    /// The flight records that the job has left, and whether every rank exited with status 0. For `collectix run` only.
    #[doc(hidden)]
    pub fn flight_records(&self) -> (&[PathBuf], bool) {
        (&self.1.records, self.1.is_orderly)
    }

    /// Whether the launcher has stopped ranks that had outlived a failure. For `collectix run` only.
    #[doc(hidden)]
    pub fn has_stopped_survivors(&self) -> bool {
        self.1.has_stopped_survivors
    }

    /// What a launcher should exit with, by the shell's conventions. Never zero.
    ///
    /// That is the rank's own code, 128 plus the number of a signal, 127 for a program that was not found,
    /// 126 for one that could not start, 2 for a job that is described wrongly, and otherwise 1.
    pub fn exit_code(&self) -> u8 {
        match &self.0 {
            Cause::Ended { status, .. } => match Signal::that_caused(*status) {
                Some(signal) => signal.exit_code(),
                None => status.code().and_then(|code| code.try_into().ok()).unwrap_or(1),
            },
            Cause::Interrupted(signal) => signal.exit_code(),
            Cause::Start { error, .. } if error.kind() == io::ErrorKind::NotFound => 127,
            Cause::Start { .. } => 126,
            Cause::NoRanks | Cause::Nodes(_) => 2,
            Cause::Setup(_) | Cause::Wait { .. } | Cause::Output(_) => 1,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("a job needs at least one rank")]
    NoRanks,
    #[error("{0}")]
    Nodes(String),
    #[error("could not prepare the job: {0}")]
    Setup(io::Error),
    #[error("rank {rank} could not start `{}`: {error}", program.display())]
    Start { rank: usize, program: OsString, error: io::Error },
    #[error("rank {rank} {}", describe(*status))]
    Ended { rank: usize, status: ExitStatus },
    #[error("could not learn how rank {rank} ended: {error}")]
    Wait { rank: usize, error: io::Error },
    #[error("could not write the output: {0}")]
    Output(io::Error),
    #[error("the job was interrupted by {0}")]
    Interrupted(Signal),
}

impl Cause {
    /// Whether a rank was killed, as opposed to having exited. Windows does not tell the two apart.
    pub fn is_signal(&self) -> bool {
        matches!(self, Self::Ended { status, .. } if cfg!(windows) || Signal::that_caused(*status).is_some())
    }
}

fn describe(status: ExitStatus) -> String {
    match (Signal::that_caused(status), status.code()) {
        (Some(signal), _) => format!("was killed by {signal}"),
        (None, Some(code @ 0..)) => format!("exited with status {code}"),
        // Windows' exception codes, which the standard library prints in hexadecimal.
        (None, _) => format!("ended with {status}"),
    }
}

//! The checkpoint that this rank is writing in the background. There is at most one.

use std::path::PathBuf;

use collectix::{Group, Work};
use futures::FutureExt;

use super::FileError;

#[derive(Default)]
pub(crate) struct Writer {
    pending: Option<Pending>,
    /// The step of the last checkpoint that this rank has completed.
    pub written: Option<u64>,
    /// A failure that the program has not been told of yet.
    pub failure: Option<FileError>,
}

struct Pending {
    step: Option<u64>,
    path: PathBuf,
    work: Work<Result<(), FileError>>,
}

impl Writer {
    /// Waits for the last write, and has the worker start `write`, which makes the file `path`. `step` is given if that
    /// file is the checkpoint itself, and not just a rank's own.
    pub async fn start(
        &mut self,
        group: &Group,
        (step, path): (Option<u64>, PathBuf),
        write: impl FnOnce() -> Result<(), FileError> + Send + 'static,
    ) {
        self.wait().await;
        self.written = None;
        self.pending = Some(Pending { step, path, work: group.run_on_worker(write) });
    }

    /// Waits until nothing is being written. This is cancel safe.
    pub async fn wait(&mut self) {
        let Some(Pending { step, path, work }) = &mut self.pending else { return };
        match work.await.unwrap_or_else(|panic| Err(FileError::new(path, panic))) {
            Ok(()) => self.written = *step,
            Err(failure) => self.failure = Some(failure),
        }
        self.pending = None;
    }

    /// Takes note of a write that has ended, and returns whether one is still going on.
    pub fn is_busy(&mut self) -> bool {
        self.wait().now_or_never().is_none()
    }
}

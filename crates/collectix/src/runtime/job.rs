//! Work that the worker does for a call that the engine is running.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use futures::channel::oneshot;

use super::{Runtime, worker};

/// The result of a job, which one of a call's [stages](collectix_core::operation::Stages) waits for.
pub(crate) struct Job<T: Send + 'static>(oneshot::Receiver<std::thread::Result<T>>);

impl<T: Send + 'static> Job<T> {
    /// Runs `work` on the worker, and then wakes the rank's Scheduler.
    pub fn spawn(runtime: &Arc<dyn Runtime>, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (job, run) = Self::new(runtime, work);
        runtime.spawn_blocking(run);
        job
    }

    /// The job, and the function that runs it.
    pub fn new(
        runtime: &Arc<dyn Runtime>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> (Self, Box<dyn FnOnce() + Send>) {
        let ((sender, receiver), runtime) = (oneshot::channel(), Arc::clone(runtime));
        let run = move || {
            let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
            runtime.wake_scheduler();
        };
        (Self(receiver), Box::new(run))
    }

    /// A job that needed no worker.
    pub fn ready(result: T) -> Self {
        let (sender, receiver) = oneshot::channel();
        let _ = sender.send(Ok(result));
        Self(receiver)
    }

    /// The result, the first time that this is called after the job has ended. A panic of the job goes on from here.
    pub fn try_take(&mut self) -> Option<T> {
        Some(self.0.try_recv().ok()??.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

/// A result that was never taken may be large, or device memory.
impl<T: Send + 'static> Drop for Job<T> {
    fn drop(&mut self) {
        self.0.try_recv().ok().flatten().into_iter().for_each(worker::dispose);
    }
}

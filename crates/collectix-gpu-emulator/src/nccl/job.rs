//! Jobs: what a non-blocking communicator does in the background while it reports `ncclInProgress`.
//!
//! For the rules here a job lasts until the host has seen it end, or has aborted it. So a caller that does not poll
//! is caught even when the job happens to be quick.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle, ThreadId};

use super::{Communicator, IN_PROGRESS, POLL, SUCCESS, Status, version};
use crate::error::require;

pub struct Job {
    worker: JoinHandle<()>,
    starter: ThreadId,
}

thread_local! {
    static LAST_STARTED: RefCell<ThreadSlot> = const { RefCell::new(ThreadSlot(None)) };
}

/// The communicator of the last job that this thread started, in a version that has one job a thread.
struct ThreadSlot(Option<(ThreadId, Weak<Communicator>)>);

impl ThreadSlot {
    fn busy_communicator(&self) -> Option<Arc<Communicator>> {
        let (thread, communicator) = self.0.as_ref()?;
        let is_ours = |job: &Job| job.starter == *thread;
        communicator.upgrade().filter(|communicator| communicator.job.lock().as_ref().is_some_and(is_ours))
    }
}

impl Drop for ThreadSlot {
    fn drop(&mut self) {
        require(
            self.busy_communicator().is_none(),
            "before NCCL 2.27, a thread may not end while its job is in progress",
        );
    }
}

impl Communicator {
    /// Checks that this thread may start something on the communicator, and returns its error if it has one.
    pub fn check_ready(&self) -> Result<(), Status> {
        self.error.get().map_or(Ok(()), |&error| Err(error))?;
        require(self.job.lock().is_none(), "a communicator must be seen to be idle before it is used");
        require(
            LAST_STARTED.with_borrow(ThreadSlot::busy_communicator).is_none(),
            "before NCCL 2.27, a thread may not use a communicator while its job for another is in progress",
        );
        Ok(())
    }

    /// Starts `work` as a job of this thread, after a seeded delay.
    pub fn defer(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<(), Status> + Send + 'static,
    ) -> Status {
        let starter = thread::current().id();
        if version().has_one_job_a_thread() {
            LAST_STARTED.with_borrow_mut(|slot| slot.0 = Some((starter, Arc::downgrade(self))));
        }
        let this = self.clone();
        let worker = thread::spawn(move || {
            thread::sleep(POLL / 2 + this.jitter());
            work(&this).unwrap_or_else(|status| this.fail(status));
        });
        *self.job.lock() = Some(Job { worker, starter });
        IN_PROGRESS
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn poll(&self) -> Status {
        let mut job = self.job.lock();
        job.take_if(|job| job.worker.is_finished());
        self.error.get().copied().unwrap_or(if job.is_some() { IN_PROGRESS } else { SUCCESS })
    }

    pub fn is_idle_and_healthy(&self) -> bool {
        self.job.lock().is_none() && self.error.get().is_none()
    }

    /// Waits for the job of a communicator that has been told to abort.
    pub(super) fn join_aborted_job(&self) {
        let threads = LAST_STARTED.with_borrow(ThreadSlot::busy_communicator);
        let job = self.job.lock().take();
        if version().aborts_the_threads_job() {
            let is_own = threads.map_or(job.is_none(), |threads| std::ptr::eq(&*threads, self));
            require(
                is_own,
                "in NCCL 2.18, a job must be aborted by its own thread, and that thread may abort no other communicator",
            );
        }
        if let Some(job) = job {
            let _ = job.worker.join();
        }
    }
}

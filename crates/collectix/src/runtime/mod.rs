//! What a rank runs on: the [`Runtime`] trait, the process's threads, and the worker for whatever blocks.

pub(crate) mod budget;
pub(crate) mod clock;
pub(crate) mod job;
pub(crate) mod threads;
pub(crate) mod worker;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use collectix_core::fault::Fault;
use collectix_core::growth::Applicant;
use collectix_core::recorder::Record;
use collectix_core::roster::Roster;

/// A rank's clock and its way to its actors. Only [`park`](Self::park), [`yield_hint`](Self::yield_hint) and
/// [`resume`](Self::resume) are never called under the rank's lock. So no other method may block or call the rank.
pub trait Runtime: Send + Sync {
    /// Nanoseconds since the rank started.
    fn now_ns(&self) -> u64;
    /// Has the scheduler take a turn.
    fn wake_scheduler(&self);
    /// Asks for a link to a peer, which may be the rank itself. The Scheduler gets an event in answer.
    fn dial(&self, peer: usize);
    /// Says who the job's members are after a `shrink` or a `grow`. The last of them are the `admitted`, which must be
    /// told so, and which may be dialled from now on.
    fn note_members(&self, roster: Arc<Roster>, admitted: Vec<Applicant>);
    /// Says that the rank has ended, and will dial no more.
    fn hang_up(&self);

    /// Runs a job that may block or take long. It is safe to call this under the rank's lock.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        worker::spawn(job);
    }

    /// The waker that a sleeping call keeps, if that is not a clone of the future's own.
    fn substitute_waker(&self, _waker: &Waker) -> Option<Waker> {
        None
    }
    /// A waker that ends the caller's next [`park`](Self::park).
    fn unparker(&self) -> Waker;
    /// Blocks the caller for at most this long. It may return early for no reason.
    fn park(&self, timeout: Duration);
    /// Says that the caller has found a call unfinished, and may ask again in a loop.
    fn yield_hint(&self) {}
    /// Called after a blocking call, once the engine has returned all borrowed buffers. So this may unwind the caller.
    fn resume(&self) {}

    /// Whether ranks of one host may map each other's symmetric memory.
    fn can_share_memory(&self) -> bool {
        true
    }
    /// Whether calls are only timed, and move no payload.
    fn is_timing_only(&self) -> bool {
        false
    }
    /// Says that a call has ended, so many nanoseconds after it was made.
    fn note_call(&self, _record: &Record, _has_succeeded: bool, _time_ns: u64) {}
    /// Says that a group has failed.
    fn note_failure(&self, _fault: &Fault) {}
}

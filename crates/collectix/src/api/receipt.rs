//! Warns when a work of several steps is dropped after its receive has taken a message.
//!
//! The rank does that for a plain receive. But it cannot know what becomes of a message that has been collected from it,
//! and is still being decoded or is waiting for the rest of its batch.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use collectix_core::call::Origin;
use collectix_core::engine::Success;

use super::Group;
use super::work::{Composite, Work};
use crate::error::{Error, Result};
use crate::progress::Rank;

/// The world rank whose message has been collected, once one has. Clones share that.
#[derive(Clone, Default)]
pub(super) struct Receipt(Arc<OnceLock<usize>>);

impl Receipt {
    /// Takes note of how a receive has ended.
    pub fn note(&self, result: &Result<Success>) {
        if let Ok(Success::Peer(sender)) = result {
            _ = self.0.set(*sender);
        }
    }

    /// A work that behaves as `work` does, and warns if it is dropped after a message has been noted.
    #[track_caller]
    pub fn guard<T: Send + 'static>(self, group: &Group, work: Work<T>) -> Work<T> {
        let (rank, origin) = (Arc::clone(&group.member.rank), group.submission().origin);
        Work::composite(Guarded { work, receipt: Some(self), rank, origin })
    }
}

struct Guarded<T> {
    work: Work<T>,
    /// Dropped when the program gets the result.
    receipt: Option<Receipt>,
    rank: Arc<Rank>,
    origin: Origin,
}

impl<T: Send> Composite<T> for Guarded<T> {
    fn is_completed(&self) -> bool {
        self.work.is_completed()
    }

    fn wait_within(&self, timeout: &mut Duration) -> bool {
        self.work.wait_within(timeout)
    }

    fn error(&self) -> Option<Error> {
        self.work.error()
    }

    fn cancel(&self) {
        self.work.cancel();
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<T>> {
        let poll = Pin::new(&mut self.work).poll(context);
        self.receipt.take_if(|_| poll.is_ready());
        poll
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(&sender) = self.receipt.as_ref().and_then(|receipt| receipt.0.get())
            && self.rank.check_process().is_ok()
        {
            self.rank.note_discard(self.origin, sender);
        }
    }
}

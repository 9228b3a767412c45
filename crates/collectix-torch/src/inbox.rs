//! Tells a Python thread which calls have ended, in whatever order that happens.

use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::{Duration, Instant};

use flume::{Receiver, Sender};
use pyo3::prelude::*;

use crate::call::{Call, Progress};

#[pyclass(frozen, module = "collectix._native")]
pub struct Inbox {
    /// `None` only ends the reader's wait.
    sender: Sender<Option<Arc<Watch>>>,
    receiver: Receiver<Option<Arc<Watch>>>,
}

struct Watch {
    key: u64,
    call: Weak<Progress>,
    inbox: flume::WeakSender<Option<Arc<Watch>>>,
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        if let Some(inbox) = self.inbox.upgrade() {
            let _ = inbox.send(Some(self));
        }
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = flume::unbounded();
        Self { sender, receiver }
    }

    /// `key` arrives at least once after the call has ended, if the call is kept. A call is watched only once.
    fn watch(&self, call: &Call, key: u64) {
        let watch = Watch { key, call: Arc::downgrade(&call.0), inbox: self.sender.downgrade() };
        call.0.watch(Arc::new(watch).into());
    }

    /// The key of a call that has ended, or nothing after the timeout or a [`rouse`](Self::rouse).
    fn next(&self, py: Python, timeout: Duration) -> Option<u64> {
        let deadline = Instant::now() + timeout;
        py.detach(|| {
            // A long transfer wakes its watcher without pause, so the channel alone would never time out.
            while Instant::now() < deadline {
                let watch = self.receiver.recv_deadline(deadline).ok()??;
                if watch.call.upgrade().is_some_and(|call| call.poll()) {
                    return Some(watch.key);
                }
            }
            None
        })
    }

    fn rouse(&self) {
        let _ = self.sender.send(None);
    }
}

//! Drives the calls that have futures, and tells the watcher's threads which have ended, in whatever order.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::{Duration, Instant};

use flume::{Receiver, Sender};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::call::Call;
use crate::lead::Lead;
use crate::progress::Progress;

/// A call that is not urgent is watched within this time, unless the program has waited for it by then.
const DEFERRAL: Duration = Duration::from_millis(5);

#[pyclass(frozen, module = "collectix._native")]
pub struct Watchlist {
    /// `None` only ends the leader's wait.
    sender: Sender<Option<Arc<Watch>>>,
    receiver: Receiver<Option<Arc<Watch>>>,
    deferred: Mutex<Deferred>,
    lead: Lead,
}

#[derive(Default)]
struct Deferred {
    /// By their keys, which count up.
    watches: BTreeMap<u64, Watch>,
    /// When the leader is going to look at them. While calls keep coming it does so unasked, and nobody wakes it.
    due: Option<Instant>,
    /// A call has been deferred since the last look.
    has_new: bool,
}

struct Watch {
    key: u64,
    call: Weak<Progress>,
    list: flume::WeakSender<Option<Arc<Watch>>>,
}

impl Watch {
    fn begin(self) {
        if let Some(call) = self.call.upgrade() {
            call.watch(Arc::new(self).into());
        }
    }
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        if let Some(list) = self.list.upgrade() {
            let _ = list.send(Some(self));
        }
    }
}

#[pymethods]
impl Watchlist {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = flume::unbounded();
        Self { sender, receiver, deferred: Mutex::default(), lead: Lead::default() }
    }

    /// `key` arrives at least once after the call has ended, unless the call is freed or forgotten before.
    fn watch(&self, call: &Call, key: u64, is_urgent: bool) {
        let watch = Watch { key, call: Arc::downgrade(call.progress()), list: self.sender.downgrade() };
        if is_urgent {
            return watch.begin();
        }
        let mut deferred = self.deferred.lock();
        deferred.watches.insert(key, watch);
        deferred.has_new = true;
        if deferred.due.is_none() {
            deferred.due = Some(Instant::now() + DEFERRAL);
            let _ = self.sender.send(None);
        }
    }

    /// Spares the leader a call that was deferred, and has been concluded since.
    fn forget(&self, key: u64) {
        self.deferred.lock().watches.remove(&key);
    }

    /// Waits for the lead, and then for a call to end. Returns its key, or nothing after `timeout` or once closed.
    fn next(&self, py: Python, timeout: Duration) -> Option<u64> {
        py.detach(|| {
            self.lead.acquire();
            let deadline = Instant::now() + timeout;
            // A long transfer wakes its watcher without pause, so the channel alone would never time out.
            while Instant::now() < deadline && !self.lead.is_closed() {
                let until = self.begin_deferred().map_or(deadline, |due| due.min(deadline));
                if let Ok(Some(watch)) = self.receiver.recv_deadline(until)
                    && watch.call.upgrade().is_some_and(|call| call.poll())
                {
                    return Some(watch.key);
                }
            }
            None
        })
    }

    /// The leader goes to run code that may block, and another thread may have to take over.
    fn step_away(&self) {
        self.lead.step_away();
    }

    fn close(&self) {
        self.lead.close();
        let _ = self.sender.send(None);
    }
}

impl Watchlist {
    /// Begins the deferred watches if they are due. Returns when to do so next.
    fn begin_deferred(&self) -> Option<Instant> {
        let (mut deferred, now) = (self.deferred.lock(), Instant::now());
        if deferred.due.is_some_and(|due| due <= now) {
            deferred.due = std::mem::take(&mut deferred.has_new).then_some(now + DEFERRAL);
            std::mem::take(&mut deferred.watches).into_values().for_each(Watch::begin);
        }
        deferred.due
    }
}

//! Where a call and the stream actors that copy for it leave things for each other.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use collectix_device::Event;
use parking_lot::{Mutex, MutexGuard};

use super::Window;
use crate::runtime::Runtime;
use crate::runtime::worker::dispose;

pub(crate) struct Desk {
    rank: usize,
    pub runtime: Arc<dyn Runtime>,
    papers: Mutex<Papers>,
}

#[derive(Default)]
struct Papers {
    /// How many duties may still touch the call's buffers.
    under_way: usize,
    /// The windows of transfers that have ended, by tile.
    arrivals: Vec<(usize, Window)>,
    error: Option<String>,
    is_cancelled: bool,
    is_closed: bool,
    /// Follows the call's last copy, once that is queued.
    last_copy: Option<Arc<Event>>,
    /// The callers that are parked until that, or until the call has ended.
    waiters: Vec<Waker>,
    /// The buffers of a call that was given up before its copies ended. They go with the last transfer.
    orphan: Option<Box<dyn Send>>,
}

impl Papers {
    fn is_doomed(&self) -> bool {
        self.is_cancelled || self.error.is_some()
    }
}

impl Drop for Papers {
    fn drop(&mut self) {
        self.orphan.take().into_iter().for_each(dispose);
    }
}

impl Desk {
    pub fn new(rank: usize, runtime: Arc<dyn Runtime>) -> Self {
        Self { rank, runtime, papers: Mutex::default() }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn fail(&self, error: String) {
        self.papers.lock().error.get_or_insert(error);
        self.runtime.wake_scheduler();
    }

    pub fn collect(&self) -> Result<Vec<(usize, Window)>, String> {
        let mut papers = self.papers.lock();
        papers.error.clone().map_or_else(|| Ok(std::mem::take(&mut papers.arrivals)), Err)
    }

    /// Whether every duty has ended, or else the error.
    pub fn is_clear(&self) -> Result<bool, String> {
        let papers = self.papers.lock();
        papers.error.clone().map_or(Ok(papers.under_way == 0), Err)
    }

    /// Stops further copies from starting, and returns whether none is under way.
    pub fn cancel(&self) -> bool {
        let mut papers = self.papers.lock();
        papers.is_cancelled = true;
        papers.arrivals.clear();
        papers.under_way == 0
    }

    /// Whether the call has failed, or is about to.
    pub fn is_doomed(&self) -> bool {
        self.papers.lock().is_doomed()
    }

    pub fn adopt(&self, buffers: impl Send + 'static) {
        self.papers.lock().orphan = Some(Box::new(buffers));
    }

    pub fn note_last_copy(&self, event: &Arc<Event>) {
        self.announce(|papers| papers.last_copy = Some(Arc::clone(event)));
    }

    /// The call has ended.
    pub fn close(&self) {
        self.announce(|papers| papers.is_closed = true);
    }

    /// Blocks until the call's last copy is queued, and returns what follows it; or until the call has ended.
    pub fn wait_for_last_copy(&self) -> Option<Arc<Event>> {
        let mut papers = self.papers.lock();
        papers.waiters.push(self.runtime.unparker());
        while papers.last_copy.is_none() && !papers.is_closed {
            MutexGuard::unlocked(&mut papers, || self.runtime.park(Duration::MAX));
        }
        papers.last_copy.clone().filter(|_| !papers.is_closed && !papers.is_doomed())
    }

    fn announce(&self, change: impl FnOnce(&mut Papers)) {
        let mut papers = self.papers.lock();
        change(&mut papers);
        papers.waiters.drain(..).for_each(Waker::wake);
    }
}

/// Work of a stream actor that may touch a call's buffers. It fails the call if it is dropped without ending, as it
/// is when an actor dies.
pub(crate) struct Duty {
    desk: Arc<Desk>,
    has_ended: bool,
}

impl Duty {
    pub fn begin(desk: &Arc<Desk>) -> Self {
        desk.papers.lock().under_way += 1;
        Self { desk: Arc::clone(desk), has_ended: false }
    }

    pub fn desk(&self) -> &Arc<Desk> {
        &self.desk
    }

    /// Nothing of it may be under way. It gives the call the window of a tile, if it has one.
    pub fn end(mut self, tile: usize, window: Option<Window>) {
        self.has_ended = true;
        let mut papers = self.desk.papers.lock();
        papers.under_way -= 1;
        if !papers.is_cancelled {
            papers.arrivals.extend(window.map(|window| (tile, window)));
        }
        self.desk.runtime.wake_scheduler();
    }

    /// Ends it, and fails its call.
    pub fn fail(self, error: &dyn ToString) {
        self.desk.fail(error.to_string());
        self.end(0, None);
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if !self.has_ended {
            self.desk.fail("its stream actor stopped".to_owned());
        }
    }
}

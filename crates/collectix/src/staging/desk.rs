//! Where a call and the stream actors that copy for it leave things for each other.

use std::sync::Arc;

use actix::Addr;
use collectix_device::Event;
use parking_lot::{Condvar, Mutex};

use super::Window;
use crate::actor::dispose;
use crate::actor::scheduler::{self, Scheduler};
use crate::rank::Held;

pub(crate) struct Desk {
    rank: usize,
    scheduler: Addr<Scheduler>,
    papers: Mutex<Papers>,
    changed: Condvar,
}

#[derive(Default)]
struct Papers {
    /// How many transfers may still touch the call's buffers.
    under_way: usize,
    /// The windows of transfers that have ended, by tile.
    arrivals: Vec<(usize, Window)>,
    error: Option<String>,
    is_cancelled: bool,
    is_closed: bool,
    /// Follows the call's last copy, once that is queued.
    last_copy: Option<Arc<Event>>,
    /// The buffers of a call that was given up before its copies ended. They go with the last transfer.
    orphan: Option<Held>,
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
    pub fn new(rank: usize, scheduler: Addr<Scheduler>) -> Self {
        Self { rank, scheduler, papers: Mutex::default(), changed: Condvar::new() }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn begin_transfer(&self) {
        self.papers.lock().under_way += 1;
    }

    /// No copy of the transfer is under way any more.
    pub fn end_transfer(&self, tile: usize, window: Option<Window>) {
        let mut papers = self.papers.lock();
        papers.under_way -= 1;
        if !papers.is_cancelled {
            papers.arrivals.extend(window.map(|window| (tile, window)));
        }
        self.scheduler.do_send(scheduler::Event::Wake);
    }

    pub fn fail(&self, error: String) {
        self.papers.lock().error.get_or_insert(error);
        self.scheduler.do_send(scheduler::Event::Wake);
    }

    pub fn collect(&self) -> Result<Vec<(usize, Window)>, String> {
        let mut papers = self.papers.lock();
        papers.error.clone().map_or_else(|| Ok(std::mem::take(&mut papers.arrivals)), Err)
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

    pub fn adopt(&self, buffers: Held) {
        self.papers.lock().orphan = Some(buffers);
    }

    pub fn note_last_copy(&self, event: &Arc<Event>) {
        self.papers.lock().last_copy = Some(Arc::clone(event));
        self.changed.notify_all();
    }

    /// The call has ended.
    pub fn close(&self) {
        self.papers.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// Blocks until the call's last copy is queued, and returns what follows it; or until the call has ended.
    pub fn wait_for_last_copy(&self) -> Option<Arc<Event>> {
        let mut papers = self.papers.lock();
        self.changed.wait_while(&mut papers, |papers| papers.last_copy.is_none() && !papers.is_closed);
        papers.last_copy.clone().filter(|_| !papers.is_closed && !papers.is_doomed())
    }
}

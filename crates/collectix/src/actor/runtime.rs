//! The actors of a real rank, as that rank sees them.

use std::task::Waker;
use std::thread;
use std::time::Duration;

use actix::{Addr, Recipient};
use parking_lot::Mutex;

use super::Dial;
use super::scheduler::Scheduler;
use crate::runtime::{Runtime, clock, threads};
use crate::transport::{TransportEvent, local};

pub(super) struct ActorRuntime {
    rank: usize,
    scheduler: Addr<Scheduler>,
    /// The transport stops when this is let go.
    transport: Mutex<Option<Recipient<Dial>>>,
}

impl ActorRuntime {
    pub fn new(rank: usize, scheduler: Addr<Scheduler>, transport: Recipient<Dial>) -> Self {
        Self { rank, scheduler, transport: Mutex::new(Some(transport)) }
    }
}

impl Runtime for ActorRuntime {
    fn now_ns(&self) -> u64 {
        clock::now_ns()
    }

    fn wake_scheduler(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }

    fn dial(&self, peer: usize) {
        if peer == self.rank {
            self.scheduler.do_send(local::loopback(peer, self.scheduler.clone().recipient()));
        } else if let Some(transport) = &*self.transport.lock() {
            transport.do_send(Dial { from: self.rank, to: peer });
        }
    }

    fn hang_up(&self) {
        self.transport.lock().take();
    }

    fn unparker(&self) -> Waker {
        threads::unparker()
    }

    fn park(&self, timeout: Duration) {
        thread::park_timeout(timeout);
    }
}

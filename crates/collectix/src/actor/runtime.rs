//! The actors of a real rank, as that rank sees them.

use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use actix::{Addr, Recipient};
use parking_lot::Mutex;
use quanta::Clock;

use super::Dial;
use super::scheduler::Scheduler;
use crate::runtime::Runtime;
use crate::transport::{TransportEvent, local};

pub(super) struct ActorRuntime {
    rank: usize,
    scheduler: Addr<Scheduler>,
    /// The transport stops when this is let go.
    transport: Mutex<Option<Recipient<Dial>>>,
    /// Every call reads it, so it is the processor's counter where that can be trusted.
    clock: &'static Clock,
    started: u64,
}

impl ActorRuntime {
    pub fn new(rank: usize, scheduler: Addr<Scheduler>, transport: Recipient<Dial>) -> Self {
        static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);
        Self { rank, scheduler, transport: Mutex::new(Some(transport)), clock: &CLOCK, started: CLOCK.raw() }
    }
}

impl Runtime for ActorRuntime {
    fn now_ns(&self) -> u64 {
        self.clock.delta_as_nanos(self.started, self.clock.raw())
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
        Waker::from(Arc::new(Unpark(thread::current())))
    }

    fn park(&self, timeout: Duration) {
        thread::park_timeout(timeout);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

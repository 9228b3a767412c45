//! The [`Runtime`] of a real rank: it reaches the rank's actors through their mailboxes.

use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use actix::{Addr, Recipient};
use collectix_core::fault::Fault;
use collectix_core::growth::Applicant;
use collectix_core::roster::Roster;
use parking_lot::Mutex;

use super::TransportRequest;
use super::scheduler::Scheduler;
use crate::runtime::{Runtime, clock, threads};
use crate::transport::{TransportEvent, local};

pub(super) struct ActorRuntime {
    rank: usize,
    scheduler: Addr<Scheduler>,
    /// Absent once the rank has hung up.
    transport: Mutex<Option<Recipient<TransportRequest>>>,
    /// The rank's time counts from here.
    started_ns: u64,
}

impl ActorRuntime {
    pub fn new(rank: usize, scheduler: Addr<Scheduler>, transport: Recipient<TransportRequest>) -> Self {
        clock::start();
        Self { rank, scheduler, transport: Mutex::new(Some(transport)), started_ns: clock::now_ns() }
    }

    fn request(&self, request: TransportRequest) {
        if let Some(transport) = &*self.transport.lock() {
            transport.do_send(request);
        }
    }
}

impl Runtime for ActorRuntime {
    fn now_ns(&self) -> u64 {
        clock::now_ns().saturating_sub(self.started_ns)
    }

    fn wake_scheduler(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }

    fn dial(&self, peer: usize) {
        if peer == self.rank {
            self.scheduler.do_send(local::loopback(peer, self.scheduler.clone().recipient()));
        } else {
            self.request(TransportRequest::Dial { from: self.rank, to: peer });
        }
    }

    fn hang_up(&self) {
        self.request(TransportRequest::HangUp);
        self.transport.lock().take();
    }

    fn note_members(&self, roster: Arc<Roster>, admitted: Vec<Applicant>) {
        self.request(TransportRequest::Regrouped(roster, admitted));
    }

    fn note_failure(&self, _: &Fault) {
        self.request(TransportRequest::NoteFailure);
    }

    fn unparker(&self) -> Waker {
        threads::unparker()
    }

    fn park(&self, timeout: Duration) {
        thread::park_timeout(timeout);
    }
}

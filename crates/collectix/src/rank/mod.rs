//! The state of one rank, which its callers and its scheduler take turns to drive.
//!
//! Invariant: while a call is pending and no caller is driving, the scheduler either sleeps on the
//! links that the engine waits for, or is about to look. So work advances with nobody polling it,
//! and yet a call that its caller sees through to the end wakes no thread.

mod caller;
mod spin;
mod state;
mod task;
mod turn;

use std::sync::Arc;

use actix::{Addr, Recipient};
use collectix_core::fault::Departure;
use collectix_core::frame::GroupId;
use parking_lot::Mutex;

pub(crate) use self::caller::{Outcome, Request};
pub(crate) use self::spin::Patience;
use self::state::{Guard, State};
pub(crate) use self::task::{Held, lend, lend_all};
pub(crate) use self::turn::Turn;
use crate::actor::Dial;
use crate::actor::scheduler::Scheduler;
use crate::link::{Line, Link};

pub(crate) type Engine = collectix_core::engine::Engine<dyn Link, task::Task>;

pub(crate) struct Rank {
    id: usize,
    state: Mutex<State>,
}

impl Rank {
    pub fn new(
        id: usize,
        scheduler: Addr<Scheduler>,
        transport: Recipient<Dial>,
        patience: Patience,
    ) -> Self {
        Self { id, state: Mutex::new(State::new(id, scheduler, transport, patience)) }
    }

    /// Its rank in the world.
    pub fn id(&self) -> usize {
        self.id
    }

    pub fn set_patience(&self, patience: Patience) {
        self.lock().patience = patience;
    }

    /// Changes the engine other than by making a call or driving it.
    pub fn with_engine(&self, change: impl FnOnce(&mut Engine)) {
        let mut state = self.lock();
        state.shielded(change);
        state.publish();
    }

    /// Ends a group after its pending calls, and the rank after its last group.
    pub fn close(&self, group: GroupId) {
        let mut state = self.lock();
        state.shielded(|engine| engine.close(group));
        state.has_closed = true;
        if state.take_leave_if_deserted() {
            state.summon();
        }
    }

    pub fn attach(&self, peer: usize, link: Box<dyn Link>, line: Arc<dyn Line>) {
        let mut state = self.lock();
        state.engine.attach(peer, link);
        state.connect(peer, line);
    }

    pub fn lose(&self, peer: usize, how: Departure) {
        self.lock().engine.lose(peer, how);
    }

    /// Lets go of the links and the transport. Results that have not been collected remain.
    pub fn disconnect(&self) {
        self.lock().disconnect();
    }

    #[inline]
    fn lock(&self) -> Guard<'_> {
        self.state.lock()
    }
}

//! What lies under a rank's lock, and how the engine's news gets out from there.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Waker;

use collectix_core::control::ControlMessage;
use collectix_core::engine::{Action, Finished};
use collectix_core::fault::describe_panic;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::caller::Outcome;
use super::task::OpBuffers;
use super::{Engine, WaitPolicy};
use crate::error::Error;
use crate::runtime::Runtime;
use crate::runtime::worker::dispose;
use crate::telemetry::{FlightLog, Meters};
use crate::transport::ControlChannel;

/// How many notices are kept for a peer whose line is not open yet. The latest matter most.
const UNSENT_LIMIT: usize = 64;

/// Where a call's result goes.
pub(super) enum Slot {
    Pending(Option<Waker>),
    /// Nobody wants the result.
    Abandoned,
    Done(Outcome),
}

enum Contact {
    Unsent(VecDeque<ControlMessage>),
    Open(Arc<dyn ControlChannel>),
}

pub(super) struct State {
    id: usize,
    pub engine: Engine,
    pub slots: Slab<Slot>,
    /// The memory of abandoned calls. Its destructor is the user's, so it runs outside the lock.
    pub litter: Vec<OpBuffers>,
    /// To be woken once the lock is let go.
    pub wakers: Vec<Waker>,
    contacts: FxHashMap<usize, Contact>,
    pub runtime: Arc<dyn Runtime>,
    pub is_timing_only: bool,

    pub meters: Meters,
    pub flight: FlightLog,
    /// Where the flight record was last written on a failure.
    flight_record: Option<PathBuf>,

    pub patience: WaitPolicy,
    /// Since when the engine has been seen not to move.
    pub stalled_since: Option<u64>,
    /// How many callers are driving.
    pub drivers: usize,
    /// A caller has gone to sleep on a call since one was last woken.
    pub is_awaited: bool,
    /// A wake-up is in the scheduler's mailbox.
    pub is_summoned: bool,
    /// The scheduler will look again in a moment of its own accord.
    pub is_polling: bool,
    /// Since its last turn, a caller has left work pending and may be back for it.
    pub was_visited: bool,
    /// Some group has been closed, so having none means the end and not the beginning.
    pub has_closed: bool,
}

impl State {
    pub fn new(id: usize, runtime: Arc<dyn Runtime>) -> Self {
        Self {
            id,
            engine: Engine::new(id),
            slots: Slab::new(),
            litter: Vec::new(),
            wakers: Vec::new(),
            contacts: FxHashMap::default(),
            is_timing_only: runtime.is_timing_only(),
            runtime,
            meters: Meters::new(id),
            flight: FlightLog::default(),
            flight_record: None,
            patience: WaitPolicy::default(),
            stalled_since: None,
            drivers: 0,
            is_awaited: false,
            is_summoned: false,
            is_polling: false,
            was_visited: false,
            has_closed: false,
        }
    }

    /// Tells the engine the time, and returns it in nanoseconds.
    #[inline]
    pub fn read_clock(&mut self) -> u64 {
        let now_ns = self.runtime.now_ns();
        self.engine.handle_time(now_ns, |peer, time_ns| {
            // A counter for each pair of ranks would slow a large simulation by a tenth.
            if !self.patience.is_simulated {
                self.meters.waited(peer, time_ns);
            }
        });
        now_ns
    }

    /// One pass of the engine. Returns whether another may achieve more.
    #[inline(never)]
    pub fn pass(&mut self) -> bool {
        let moved = self.shielded(Engine::poll_progress);
        self.publish();
        moved
    }

    /// Turns a panic in the engine, or in a user's buffer, into the failure of every call.
    #[inline]
    pub fn shielded<R: Default>(&mut self, work: impl FnOnce(&mut Engine) -> R) -> R {
        catch_unwind(AssertUnwindSafe(|| work(&mut self.engine))).unwrap_or_else(|panic| {
            self.engine.abort_all(describe_panic(&*panic));
            R::default()
        })
    }

    /// Carries out the engine's actions, and then reports its finished calls.
    #[inline]
    pub fn publish(&mut self) {
        if self.engine.has_actions() {
            self.act();
        }
        if self.engine.has_finished() {
            self.report();
        }
    }

    #[cold]
    fn act(&mut self) {
        let mut has_failed = false;
        for action in self.engine.poll_actions() {
            match action {
                Action::Dial(peer) => self.runtime.dial(peer),
                Action::Send(peer, notice) => {
                    self.contacts
                        .entry(peer)
                        .or_insert_with(|| Contact::Unsent(VecDeque::new()))
                        .tell(notice);
                }
                Action::GroupFailed(group, fault) => {
                    tracing::warn!(target: "collectix", rank = self.id, %group, %fault, "group failed");
                    self.runtime.note_failure(&fault);
                    has_failed = true;
                }
            }
        }
        if has_failed {
            self.read_clock();
            self.flight_record = self.flight.write_on_failure(&mut self.engine);
        }
    }

    #[inline]
    fn report(&mut self) {
        self.read_clock();
        self.engine.poll_finished(|Finished { record, operation: mut memory, result }, time_ns| {
            drop(memory.span.take());
            let (ticket, is_staged, held) = (memory.ticket, memory.device.is_some(), memory.release());
            self.meters.call_ended(&record, result.is_ok(), time_ns);
            self.runtime.note_call(&record, result.is_ok(), time_ns);
            let slot = &mut self.slots[ticket];
            if let Slot::Pending(waker) = slot {
                self.is_awaited &= waker.is_none();
                self.wakers.extend(waker.take());
                let explain =
                    |failure: Box<_>| Error::from_failure(&record, &failure, self.flight_record.as_deref());
                *slot = Slot::Done((held, result.map_err(explain)));
            } else {
                self.slots.remove(ticket);
                if is_staged { dispose(held) } else { self.litter.push(held) }
            }
        });
        if self.take_leave_if_deserted() || !self.litter.is_empty() {
            self.wake_scheduler();
        }
    }

    /// Has the scheduler take a turn now.
    pub fn wake_scheduler(&mut self) {
        if !std::mem::replace(&mut self.is_summoned, true) {
            self.runtime.wake_scheduler();
        }
    }

    /// Has the scheduler take over shortly, unless a caller is back by then. A stream of such calls
    /// keeps it polling, which is cheaper than waking it for each.
    #[inline]
    pub fn leave_for_now(&mut self) {
        if !self.engine.is_idle() {
            self.was_visited = true;
            if !self.is_polling {
                self.wake_scheduler();
            }
        }
    }

    pub fn connect(&mut self, peer: usize, line: Arc<dyn ControlChannel>) {
        if let Some(Contact::Unsent(notices)) = self.contacts.insert(peer, Contact::Open(Arc::clone(&line))) {
            notices.into_iter().for_each(|notice| line.send(notice));
        }
    }

    /// If the last group has ended, says so to every peer before the program can exit.
    pub fn take_leave_if_deserted(&mut self) -> bool {
        let is_deserted = self.has_closed && self.engine.has_no_groups();
        if is_deserted {
            for (_, contact) in self.contacts.drain() {
                if let Contact::Open(line) = contact {
                    line.say_goodbye();
                }
            }
        }
        is_deserted
    }

    pub fn disconnect(&mut self) {
        self.engine.detach_all();
        self.contacts.clear();
        self.runtime.hang_up();
    }
}

impl Contact {
    fn tell(&mut self, notice: ControlMessage) {
        match self {
            Self::Open(line) => line.send(notice),
            Self::Unsent(notices) => {
                if notices.len() == UNSENT_LIMIT {
                    notices.pop_front();
                }
                notices.push_back(notice);
            }
        }
    }
}

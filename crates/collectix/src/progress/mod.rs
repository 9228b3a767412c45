//! The state of one rank, which its callers and its scheduler take turns to drive.
//!
//! Invariant: while a call is pending and no caller is driving, the scheduler either sleeps on the
//! links that the engine waits for, or is about to look. So work advances with nobody polling it,
//! and yet a call that its caller sees through to the end wakes no thread.

mod borrow;
mod caller;
mod guard;
mod spin;
mod state;
mod task;
mod turn;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use collectix_core::dump::Dump;
use collectix_core::frame::GroupId;
use parking_lot::Mutex;

pub(crate) use self::borrow::{lend, lend_all};
pub(crate) use self::caller::Outcome;
use self::guard::Guard;
pub(crate) use self::spin::WaitPolicy;
use self::state::State;
pub(crate) use self::task::{OpBuffers, OwnedBuffers};
pub use self::turn::NextWake;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{GpuContext, GpuRuntime};
use crate::platform::fork;
use crate::runtime::Runtime;
use crate::telemetry::FlightLog;
use crate::transport::{Link, TransportEvent};

pub(crate) type Engine = collectix_core::engine::Engine<dyn Link, task::Task>;

pub(crate) struct Rank {
    id: usize,
    /// Of the process that made it.
    generation: usize,
    runtime: Arc<dyn Runtime>,
    gpu: GpuContext,
    state: Mutex<State>,
}

impl Rank {
    pub fn new(id: usize, runtime: Arc<dyn GpuRuntime>) -> Self {
        let (gpu, runtime) = (GpuContext::new(id, Arc::clone(&runtime)), runtime as Arc<dyn Runtime>);
        let state = Mutex::new(State::new(id, Arc::clone(&runtime)));
        Self { id, generation: fork::generation(), runtime, gpu, state }
    }

    /// Its rank in the world.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    #[inline]
    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    /// Refuses a forked child. Only the methods that say so may be called without this check.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.generation == fork::generation() {
            return Ok(());
        }
        let why = format!("this process was forked from rank {}, and cannot use its groups", self.id);
        Err(Error::new(ErrorKind::Forked, why))
    }

    pub fn gpu(&self) -> &GpuContext {
        &self.gpu
    }

    /// Sets what is known only once the ranks have met.
    pub fn settle_in(&self, patience: WaitPolicy, flight: FlightLog) {
        let mut state = self.lock();
        (state.patience, state.flight) = (patience, flight);
    }

    /// Takes what the scheduler has been told, and returns whether a turn is due.
    pub fn hear(&self, event: TransportEvent) -> bool {
        match event {
            TransportEvent::Wake => {}
            TransportEvent::Connected { peer, link, control } => {
                let mut state = self.lock();
                state.connect(peer, control);
                return state.engine.handle_link(peer, link) || state.has_closed;
            }
            TransportEvent::Received { peer, message } => {
                self.tend(|engine| engine.handle_control(peer, message))
            }
            TransportEvent::Disconnected { peer, reason } => {
                self.tend(|engine| _ = engine.handle_disconnect(peer, reason))
            }
            TransportEvent::Stopped => {
                self.tend(|engine| engine.abort_all("its transport stopped".to_owned()))
            }
        }
        true
    }

    /// Changes the engine other than by making a call or driving it. Does nothing in a forked child.
    pub fn with_engine(&self, change: impl FnOnce(&mut Engine)) {
        if self.check_process().is_ok() {
            let mut state = self.lock();
            state.shielded(change);
            state.publish();
            state.leave_for_now();
        }
    }

    /// Ends a group after its pending calls, and the rank after its last group. Does nothing in a
    /// forked child.
    pub fn close(&self, group: GroupId) {
        if self.check_process().is_ok() {
            let mut state = self.lock();
            state.shielded(|engine| engine.close(group));
            state.publish();
            state.has_closed = true;
            if state.take_leave_if_deserted() {
                state.wake_scheduler();
            }
        }
    }

    /// Fails every call, and lets go of the links and the transport. Results that have not been collected remain.
    pub fn stop(&self, why: &str) {
        self.tend(|engine| engine.abort_all(why.to_owned()));
        self.lock().disconnect();
    }

    pub fn dump(&self) -> Dump {
        let state = &mut *self.lock();
        let now_ns = state.read_clock();
        state.flight.dump(&mut state.engine, now_ns)
    }

    pub fn write_flight_record(&self, dir: &Path) -> io::Result<PathBuf> {
        let state = &mut *self.lock();
        state.read_clock();
        state.flight.write(&mut state.engine, dir)
    }

    fn tend(&self, change: impl FnOnce(&mut Engine)) {
        let mut state = self.lock();
        state.shielded(change);
        state.publish();
    }

    #[inline]
    fn lock(&self) -> Guard<'_> {
        Guard(self.state.lock())
    }
}

//! A caller's dealings with its rank: submitting, driving, waiting and collecting.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use collectix_core::engine::{Request, Submission, Success};
use collectix_core::operation::Buffers;
use tracing::Span;

use super::Rank;
use super::guard::Guard;
use super::spin::{Limits, Spun, spin};
use super::state::{Slot, State};
use super::task::{OpBuffers, Task};
use crate::error::Error;
use crate::gpu::DeviceCall;
use crate::runtime::Runtime;
use crate::telemetry;

/// A call's memory, and how the call ended.
pub(crate) type Outcome = (OpBuffers, Result<Success, Error>);

/// A caller that has its rank's lock, in order to make one call.
pub(crate) struct Caller<'a> {
    state: Guard<'a>,
    runtime: &'a dyn Runtime,
    submission: &'a Submission<'a>,
    request: &'a Request,
    span: Option<Box<Span>>,
}

impl Caller<'_> {
    /// Tries to finish a short call on the spot. If it cannot, the call must be started or run.
    #[inline(never)]
    pub fn sprint(&mut self, memory: &mut dyn Buffers, will_block: bool) -> bool {
        let state = &mut *self.state;
        let (Request::Collective(call), false) = (self.request, state.is_timing_only) else { return false };
        let is_patient = state.patience.of_sprint(self.runtime, will_block);
        let Some(record) =
            state.shielded(|engine| engine.try_fast_path(self.submission, call, memory, is_patient))
        else {
            return false;
        };
        state.read_clock();
        let time_ns = state.engine.record_fast_path(record);
        state.meters.call_ended(&record, true, time_ns);
        self.runtime.note_call(&record, true, time_ns);
        true
    }

    /// Queues the call and sends what can be sent at once. Returns the ticket for its result.
    pub fn start(mut self, held: OpBuffers, device: Option<Box<DeviceCall>>) -> usize {
        let ticket = self.submit(held, device);
        self.state.pass();
        self.state.leave_for_now();
        ticket
    }

    /// Queues the call and sees it through.
    pub fn run(mut self, held: OpBuffers) -> Outcome {
        let ticket = self.submit(held, None);
        wait(&mut self.state, self.runtime, ticket, &mut { Duration::MAX });
        self.state.collect(ticket)
    }

    #[inline]
    fn submit(&mut self, held: OpBuffers, device: Option<Box<DeviceCall>>) -> usize {
        let state = &mut *self.state;
        let ticket = state.slots.insert(Slot::Pending(None));
        let moves_payload = !state.is_timing_only
            || self.request.signature().method().is_none_or(|method| method.reads_its_payload());
        let task = Task { ticket, buffers: held, device, moves_payload, span: self.span.take() };
        state.stalled_since = None;
        if let Err((task, why)) = state.engine.handle_call(self.submission, self.request, task) {
            state.slots[ticket] =
                Slot::Done((task.release(), Err(Error::invalid(self.request.signature(), why))));
        }
        if matches!(self.request, Request::Agree(_) | Request::Shrink) {
            // Only the scheduler's ticks carry an agreement on.
            state.wake_scheduler();
        }
        ticket
    }
}

impl Rank {
    /// Begins a call.
    #[inline(always)]
    pub fn call<'a>(&'a self, group: &str, submission: &'a Submission, request: &'a Request) -> Caller<'a> {
        let span = telemetry::call_span(self.id, group, || request.signature());
        let mut state = self.lock();
        state.meters.call_made(state.slots.len() + 1);
        state.read_clock();
        Caller { state, runtime: self.runtime(), submission, request, span }
    }

    /// Returns whether the call has ended within the budget, which is reduced by the time spent.
    pub fn wait(&self, ticket: usize, budget: &mut Duration) -> bool {
        wait(&mut self.lock(), self.runtime(), ticket, budget)
    }

    #[inline]
    pub fn poll(&self, ticket: usize, context: &Context) -> Poll<Outcome> {
        let mut state = self.lock();
        let limits = state.patience.of_future();
        match drive(&mut state, ticket, limits) {
            Spun::Reached => return Poll::Ready(state.collect(ticket)),
            Spun::OutOfTime => {
                drop(state);
                context.waker().wake_by_ref();
            }
            Spun::Stalled => state.set_waker(ticket, context.waker()),
        }
        Poll::Pending
    }

    /// Whether the call has ended, after one pass of the engine if need be.
    pub fn check(&self, ticket: usize) -> bool {
        let mut state = self.lock();
        if !state.is_done(ticket) && state.pass() {
            state.leave_for_now();
        }
        state.is_done(ticket) || {
            drop(state);
            self.runtime.yield_hint();
            false
        }
    }

    /// The error of a call that has failed, without its buffer.
    pub fn error(&self, ticket: usize) -> Option<Error> {
        match &self.lock().slots[ticket] {
            Slot::Done((_, Err(error))) => Some(error.duplicate()),
            _ => None,
        }
    }

    /// Takes the result of a call that has ended.
    pub fn collect(&self, ticket: usize) -> Outcome {
        self.lock().collect(ticket)
    }

    /// Gives up the result. The call still runs, because the peers need it, unless it is a wait for a signal.
    pub fn abandon(&self, ticket: usize) {
        let mut state = self.lock();
        state.is_awaited &= !matches!(state.slots[ticket], Slot::Pending(Some(_)));
        if state.engine.cancel_signal_wait(|task| task.ticket == ticket) {
            state.wake_scheduler();
        }
        // Whatever is replaced has a destructor that may come back for the lock.
        let replaced = match state.is_done(ticket) {
            true => state.slots.remove(ticket),
            false => std::mem::replace(&mut state.slots[ticket], Slot::Abandoned),
        };
        drop(state);
        drop(replaced);
    }
}

impl State {
    /// One that is replaced is woken, which is harmless and drops it outside the lock.
    fn set_waker(&mut self, ticket: usize, waker: &Waker) {
        if let Slot::Pending(held) = &mut self.slots[ticket]
            && held.as_ref().is_none_or(|held| !held.will_wake(waker))
        {
            self.wakers.extend(held.replace(waker.clone()));
        }
        self.is_awaited = true;
    }

    #[inline]
    fn is_done(&self, ticket: usize) -> bool {
        matches!(self.slots[ticket], Slot::Done(_))
    }

    #[inline]
    fn collect(&mut self, ticket: usize) -> Outcome {
        match self.slots.remove(ticket) {
            Slot::Done(outcome) => outcome,
            _ => unreachable!("only a call that has ended is collected"),
        }
    }
}

/// Drives towards the end of one call, and leaves whatever is still pending to the scheduler.
#[inline]
fn drive(state: &mut Guard, ticket: usize, limits: Limits) -> Spun {
    if state.is_done(ticket) {
        return Spun::Reached;
    }
    state.drivers += 1;
    let spun = spin(state, limits, |state| state.is_done(ticket));
    state.drivers -= 1;
    if spun == Spun::Stalled {
        state.wake_scheduler()
    } else {
        state.leave_for_now()
    }
    spun
}

#[inline]
fn wait(state: &mut Guard, runtime: &dyn Runtime, ticket: usize, budget: &mut Duration) -> bool {
    // A wait with no limit need not read the clock.
    let (allowed, started) = (*budget, (*budget != Duration::MAX).then(|| runtime.now_ns()));
    let spent = || started.map_or(0, |started| runtime.now_ns().saturating_sub(started));
    let left = || allowed.saturating_sub(Duration::from_nanos(spent()));
    let limits = state.patience.of_blocked_caller(allowed);
    if drive(state, ticket, limits) == Spun::Stalled {
        state.set_waker(ticket, &runtime.unparker());
        while !state.is_done(ticket) && !left().is_zero() {
            state.unlocked(|| runtime.park(left()));
        }
    }
    *budget = left();
    state.is_done(ticket)
}

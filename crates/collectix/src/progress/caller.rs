//! What a caller does with its rank: it submits a call, drives the engine or sleeps, and collects the result.

use std::task::Waker;
use std::time::Duration;

use collectix_core::call::Origin;
use collectix_core::engine::{Request, Submission};
use collectix_core::operation::Buffers;
use collectix_core::roster::Roster;
use collectix_core::signature::{Method, Signature};
use tracing::Span;

use super::Rank;
use super::lock::{Deferred, Guard};
use super::slots::{LONG_CALL_BYTES, Outcome, Pace};
use super::spin::{Limits, SpinOutcome, spin};
use super::state::catch_panic;
use super::task::{OpBuffers, Task};
use crate::error::Error;
use crate::gpu::DeviceCall;
use crate::telemetry;

/// What a poll with no time to drive takes off its call's inline time. So even a future that never gets any time goes to
/// sleep in the end.
const SKIPPED_POLL: Duration = Duration::from_micros(10);

/// A caller that holds its rank's lock in order to make one call.
pub(crate) struct Caller<'a> {
    state: Guard<'a>,
    rank: &'a Rank,
    roster: &'a Roster,
    submission: &'a Submission<'a>,
    request: &'a Request,
    span: Option<Box<Span>>,
    made_ns: u64,
}

/// What came of polling a call for a future.
pub(crate) enum Polled {
    Done(Outcome),
    /// The future has used its time, and should drive the call on after yielding.
    Yield,
    /// The Scheduler has the call, and will wake the future when it has ended.
    Sleep,
}

impl Caller<'_> {
    /// Tries to finish a short collective on the caller's stack. If that fails, the call must be started or run.
    #[inline(never)]
    pub fn try_fast_path(&mut self, buffers: &mut dyn Buffers, will_block: bool) -> bool {
        let (state, runtime) = (&mut *self.state, &*self.rank.runtime);
        let (Request::Collective(call), false) = (self.request, self.rank.is_timing_only) else {
            return false;
        };
        let keep_waiting = state.policy.fast_path(runtime, will_block, state.core_sharing.is_shared());
        let run =
            |engine: &mut super::Engine| engine.try_fast_path(self.submission, call, buffers, keep_waiting);
        let Some(record) = catch_panic(&mut state.engine, run) else { return false };
        state.read_clock();
        let time_ns = state.engine.record_fast_path(record);
        state.meters.call_ended(&record, true, time_ns);
        runtime.note_call(&record, true, time_ns);
        // The fast path may have read past one-sided accesses, for which the Scheduler would then not be woken.
        state.leave_work();
        true
    }

    /// Queues the call, and returns the ticket for its result. A short call sends what it can at once, unless it is behind
    /// other collectives. Then it leaves with those that follow it, when someone next drives the engine.
    pub fn start(mut self, buffers: OpBuffers, device: Option<Box<DeviceCall>>) -> usize {
        let ticket = self.submit(buffers, device);
        let is_behind =
            matches!(self.request, Request::Collective(_)) && self.state.engine.queued(self.roster.id) > 1;
        if is_behind {
            self.state.burst.note_call(self.made_ns);
        }
        if is_behind || self.state.slots.inline_time(ticket).is_zero() {
            self.state.update(|_| ());
        } else {
            self.state.pass();
        }
        self.state.leave_work();
        ticket
    }

    /// Queues the call, and blocks until it has ended.
    pub fn run(mut self, buffers: OpBuffers, device: Option<Box<DeviceCall>>) -> Outcome {
        let ticket = self.submit(buffers, device);
        self.rank.block(&mut self.state, ticket, &mut { Duration::MAX });
        self.state.slots.collect(ticket)
    }

    #[inline]
    fn submit(&mut self, buffers: OpBuffers, mut device: Option<Box<DeviceCall>>) -> usize {
        let (state, request) = (&mut *self.state, self.request);
        let signature = request.signature();
        let of_length = |bytes| if bytes >= LONG_CALL_BYTES { Pace::Long } else { Pace::Short };
        let pace = match request {
            Request::Collective(call) => of_length(call.bytes(self.roster.size())),
            Request::Watch => Pace::Passive,
            _ if signature.is_message_with(Signature::ANY_LENGTH) => Pace::Short,
            _ => of_length(signature.bytes()),
        };
        let ticket = state.slots.insert(pace, device.is_some());
        let moves_payload = !self.rank.is_timing_only
            || signature.method().is_none_or(|method| method.reads_its_payload())
            || signature.is_message_with(Signature::VALUE);
        device.iter_mut().for_each(|device| device.take_turn());
        let task = Task { ticket, buffers, device, moves_payload, span: self.span.take() };
        state.stalled_since = None;
        match state.engine.handle_call(self.submission, request, task) {
            Ok(None) => {}
            Ok(Some(transfer)) => {
                let receive = (signature.method() == Some(Method::Recv)).then_some(self.submission.origin);
                state.slots.set_transfer(ticket, transfer, receive);
            }
            Err((task, why)) => {
                state.slots.fill(ticket, (task.release(), Err(Error::invalid(signature, why))));
            }
        }
        if request.is_agreement() {
            // An agreement advances on timeouts, which only the Scheduler handles.
            state.wake_scheduler();
        }
        ticket
    }
}

impl Rank {
    /// Begins a call.
    #[inline(always)]
    pub fn call<'a>(
        &'a self,
        roster: &'a Roster,
        submission: &'a Submission,
        request: &'a Request,
    ) -> Caller<'a> {
        let span = telemetry::call_span(self.id, &roster.name, || request.signature());
        let mut state = self.lock();
        state.meters.call_made(state.slots.len() + 1);
        let made_ns = state.read_clock();
        Caller { state, rank: self, roster, submission, request, span, made_ns }
    }

    /// Drives the engine, and then sleeps, until a call has ended or `timeout` has passed. Returns whether the
    /// call has ended, and takes the time spent off `timeout`.
    pub fn wait(&self, ticket: usize, timeout: &mut Duration) -> bool {
        self.block(&mut self.lock(), ticket, timeout)
    }

    /// Drives the engine for a future, for at most `allowance`.
    #[inline]
    pub fn poll(&self, ticket: usize, allowance: Duration, waker: &Waker) -> Polled {
        let mut state = self.lock();
        let inline_time = state.slots.inline_time(ticket);
        let limits = Limits {
            slice: allowance.min(state.policy.future_slice).min(inline_time),
            stall: state.policy.future,
        };
        let outcome = match (inline_time, allowance) {
            (Duration::ZERO, _) => SpinOutcome::Stalled,
            (_, Duration::ZERO) => SpinOutcome::OutOfTime(SKIPPED_POLL),
            _ => drive(&mut state, ticket, limits),
        };
        if state.slots.is_done(ticket) {
            return Polled::Done(state.slots.collect(ticket));
        }
        if let SpinOutcome::OutOfTime(time) = outcome {
            let unneeded = state.slots.spend_inline_time(ticket, time);
            state.deferred.extend(unneeded.map(Deferred::Wake));
            return Polled::Yield;
        }
        // Waking it would poll this future again, for ever if its executor makes a new waker for each poll.
        let replaced =
            sleep_on(&mut state, ticket, self.runtime.substitute_waker(waker).as_ref().unwrap_or(waker));
        state.deferred.extend(replaced.map(|waker| Deferred::Run(Box::new(|| drop(waker)))));
        Polled::Sleep
    }

    /// Whether a call has ended, after one pass of the engine if need be.
    pub fn check(&self, ticket: usize) -> bool {
        let mut state = self.lock();
        if !state.slots.is_done(ticket) && state.pass() {
            state.leave_work();
        }
        state.slots.is_done(ticket) || {
            drop(state);
            self.runtime.yield_hint();
            false
        }
    }

    /// The error of a call that has failed, without its buffer.
    pub fn error(&self, ticket: usize) -> Option<Error> {
        self.lock().slots.outcome(ticket)?.1.as_ref().err().map(Error::duplicate)
    }

    /// Takes the result of a call that has ended.
    pub fn collect(&self, ticket: usize) -> Outcome {
        self.lock().slots.collect(ticket)
    }

    /// Cancels a send or a receive, unless it has been matched.
    pub fn cancel(&self, ticket: usize) {
        let mut state = self.lock();
        if let Some(transfer) = state.slots.pending_transfer(ticket) {
            state.update_now(|engine| engine.cancel(transfer));
            state.leave_work();
        }
    }

    /// Warns that the receive at `origin` has taken a message which its program will never see.
    pub fn note_discard(&self, origin: Origin, sender: usize) {
        self.lock().note_discard(Some((origin, sender)));
    }

    /// Gives up a call's result. The call still runs if the peers may need it.
    pub fn abandon(&self, ticket: usize) {
        let mut state = self.lock();
        let transfer = state.slots.pending_transfer(ticket);
        // Their destructors may come back for the lock.
        let (slot, _waker) = state.slots.abandon(ticket);
        if let Some(transfer) = transfer {
            state.update(|engine| engine.abandon(transfer));
        }
        state.note_discard(slot.as_ref().and_then(|slot| slot.received()));
        drop(state);
        if let Some(slot) = slot.filter(|slot| slot.is_heavy) {
            self.runtime.spawn_blocking(Box::new(|| drop(slot)));
        }
    }

    #[inline]
    fn block(&self, state: &mut Guard, ticket: usize, timeout: &mut Duration) -> bool {
        // A wait with no limit need not read the clock.
        let (allowed, started) = (*timeout, (*timeout != Duration::MAX).then(|| self.runtime.now_ns()));
        let spent = || started.map_or(0, |started| self.runtime.now_ns().saturating_sub(started));
        let left = || allowed.saturating_sub(Duration::from_nanos(spent()));
        let limits = Limits { slice: allowed, stall: state.policy.blocked_caller };
        if drive(state, ticket, limits) == SpinOutcome::Stalled {
            // A task that has polled the call must poll it again, to get its waker back in place.
            let replaced = sleep_on(state, ticket, &self.runtime.unparker());
            state.deferred.extend(replaced.map(Deferred::Wake));
            while !state.slots.is_done(ticket) && !left().is_zero() {
                state.unlocked(|| self.runtime.park(left()));
            }
        }
        *timeout = left();
        state.slots.is_done(ticket)
    }
}

/// Drives the engine towards the end of one call. After [`SpinOutcome::Stalled`], the caller must [`sleep_on`] it.
#[inline]
fn drive(state: &mut Guard, ticket: usize, limits: Limits) -> SpinOutcome {
    if state.slots.is_done(ticket) {
        return SpinOutcome::Reached;
    }
    state.drivers += 1;
    let outcome = spin(state, limits, |state| state.slots.is_done(ticket));
    state.drivers -= 1;
    if outcome != SpinOutcome::Stalled {
        state.leave_work();
    }
    outcome
}

/// Hands a call to the Scheduler, which wakes `waker` when the call has ended. Returns the waker that this replaces, which
/// must not be dropped under the lock.
fn sleep_on(state: &mut Guard, ticket: usize, waker: &Waker) -> Option<Waker> {
    if state.slots.is_passive(ticket) {
        state.leave_work()
    } else {
        state.wake_scheduler()
    }
    state.slots.set_waker(ticket, waker)
}

//! The state that one call shares with the Stream actors and launchers that work for it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use collectix_device::{DeviceError, Event, Stream};
use parking_lot::{Mutex, MutexGuard};

use super::GpuContext;
use super::staging::BounceBuffer;
use crate::platform::exit::{ExitDelay, ExitHook};
use crate::runtime::worker::dispose;

/// How long an exiting process waits for the calls that its streams have waited for.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Counts a call's requests that are in flight, and collects their results.
pub(super) struct DeviceTracker {
    pub gpu: GpuContext,
    state: Mutex<TrackerState>,
}

#[derive(Default)]
struct TrackerState {
    /// How many requests may still touch the call's buffers.
    in_flight: usize,
    /// The bounce buffers of copies that have ended, each with the number of its tile.
    completed: Vec<(usize, BounceBuffer)>,
    error: Option<String>,
    is_cancelled: bool,
    /// A launcher's stream has come to the call's work.
    has_started: bool,
    /// Present from when a stream is made to wait for the call, until the call ends.
    exit_hook: Option<ExitHook>,
    exit_delay: Option<ExitDelay>,
    /// Set once the call has ended.
    is_closed: bool,
    /// The event after the last of the call's device work, once that is queued.
    end: Option<Arc<Event>>,
    /// The callers that are parked in [`DeviceEnd::wait`].
    waiters: Vec<Waker>,
    /// The buffers of a call that failed before its copies ended. They are freed when the last request ends.
    kept_buffers: Option<Box<dyn Send>>,
}

impl TrackerState {
    fn has_failed(&self) -> bool {
        self.is_cancelled || self.error.is_some()
    }
}

impl Drop for TrackerState {
    fn drop(&mut self) {
        self.kept_buffers.take().into_iter().for_each(dispose);
    }
}

impl DeviceTracker {
    pub fn new(gpu: &GpuContext) -> Arc<Self> {
        Arc::new(Self { gpu: gpu.clone(), state: Mutex::default() })
    }

    /// Fails the call. Only the first error is kept.
    pub fn fail(&self, error: &dyn ToString) {
        self.state.lock().error.get_or_insert(error.to_string());
        self.gpu.runtime.wake_scheduler();
    }

    /// Takes the bounce buffers whose copies have ended, or returns the call's error.
    pub fn take_completed(&self) -> Result<Vec<(usize, BounceBuffer)>, String> {
        let mut state = self.state.lock();
        state.error.clone().map_or_else(|| Ok(std::mem::take(&mut state.completed)), Err)
    }

    /// Returns whether every request has ended, or else the call's error.
    pub fn is_idle(&self) -> Result<bool, String> {
        let state = self.state.lock();
        state.error.clone().map_or(Ok(state.in_flight == 0), Err)
    }

    /// Stops further copies from starting, and returns whether no request is in flight.
    pub fn cancel(&self) -> bool {
        let mut state = self.state.lock();
        state.is_cancelled = true;
        state.completed.clear();
        state.in_flight == 0
    }

    /// Whether the call has been cancelled, or has an error that it may not have seen yet.
    pub fn has_failed(&self) -> bool {
        self.state.lock().has_failed()
    }

    /// Keeps the call's buffers until the last request has ended.
    pub fn keep_alive(&self, buffers: impl Send + 'static) {
        self.state.lock().kept_buffers = Some(Box::new(buffers));
    }

    pub fn note_start(&self) {
        self.state.lock().has_started = true;
    }

    pub fn has_started(&self) -> bool {
        self.state.lock().has_started
    }

    /// Has an exiting process wait for the call's end. A program that has waited for it on a stream takes it for finished,
    /// but the other ranks still need this one in the closing barrier.
    fn delay_exit(self: &Arc<Self>) {
        let tracker = Arc::downgrade(self);
        let hook = ExitHook::new(move || {
            if let Some(tracker) = tracker.upgrade() {
                let mut state = tracker.state.lock();
                state.exit_delay = (!state.is_closed).then(|| ExitDelay::new(EXIT_TIMEOUT));
            }
        });
        let mut state = self.state.lock();
        let _dropped_outside_the_lock =
            if state.is_closed { Some(hook) } else { state.exit_hook.replace(hook) };
        drop(state);
    }

    pub fn note_end(&self, event: &Arc<Event>) {
        self.wake_waiters(|state| state.end = Some(Arc::clone(event)));
    }

    /// Notes that the call has ended.
    pub fn close(&self) {
        let mut dropped_outside_the_lock = None;
        self.wake_waiters(|state| {
            state.is_closed = true;
            dropped_outside_the_lock = Some((state.exit_hook.take(), state.exit_delay.take()));
        });
    }

    fn wake_waiters(&self, change: impl FnOnce(&mut TrackerState)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.waiters.drain(..).for_each(Waker::wake);
    }
}

/// The caller's handle on the end of its call's device work.
#[derive(Clone)]
pub struct DeviceEnd(pub(super) Arc<DeviceTracker>);

impl DeviceEnd {
    /// Blocks until the last of the call's device work is queued or the call has ended. Returns false if `timeout`
    /// passes first.
    pub fn wait(&self, timeout: Duration) -> bool {
        let (runtime, mut state) = (&self.0.gpu.runtime, self.0.state.lock());
        let (unparker, started) = (runtime.unparker(), runtime.now_ns());
        while state.end.is_none() && !state.is_closed {
            let left = timeout.saturating_sub(Duration::from_nanos(runtime.now_ns().saturating_sub(started)));
            if left.is_zero() {
                return false;
            }
            state.waiters.push(unparker.clone());
            MutexGuard::unlocked(&mut state, || {
                runtime.park(if timeout == Duration::MAX { timeout } else { left })
            });
        }
        true
    }

    /// Makes `stream` wait for the call's device work. Returns false, and does nothing, if that work is not all queued,
    /// or if the call has ended or is failing.
    pub fn hold(&self, stream: &Stream) -> Result<bool, DeviceError> {
        let state = self.0.state.lock();
        let end = state.end.clone().filter(|_| !state.is_closed && !state.has_failed());
        drop(state);
        let Some(end) = end else { return Ok(false) };
        stream.wait(&end)?;
        self.0.delay_exit();
        Ok(true)
    }
}

/// Counts one request as in flight. Dropping it without ending it fails the call, which happens if an actor dies.
pub(super) struct InFlightGuard {
    pub tracker: Arc<DeviceTracker>,
    has_ended: bool,
}

impl InFlightGuard {
    pub fn new(tracker: &Arc<DeviceTracker>) -> Self {
        tracker.state.lock().in_flight += 1;
        Self { tracker: Arc::clone(tracker), has_ended: false }
    }

    /// Ends the request, and gives the call a tile's bounce buffer if there is one. The device must have finished with
    /// the request.
    pub fn end(mut self, tile: Option<(usize, BounceBuffer)>) {
        self.has_ended = true;
        let mut state = self.tracker.state.lock();
        state.in_flight -= 1;
        if !state.is_cancelled {
            state.completed.extend(tile);
        }
        self.tracker.gpu.runtime.wake_scheduler();
    }

    /// Ends the request, and fails its call.
    pub fn fail(self, error: &dyn ToString) {
        self.tracker.fail(error);
        self.end(None);
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        if !self.has_ended {
            self.tracker.fail(&"its stream actor stopped");
        }
    }
}

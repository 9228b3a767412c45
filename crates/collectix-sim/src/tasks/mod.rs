//! Runs tokio's own tasks and timers on virtual time.
//!
//! Each process has a runtime whose clock is paused. The simulator polls the program itself, inside that runtime's
//! context. It moves the runtime's clock, and gives its tasks and timers a turn, in a *tick*.
//!
//! Tokio does not say when its next timer is due, so a process ticks every millisecond for as long as it may have one:
//! while it has tasks, or something other than a call or a computation holds its program's waker. After a second in which
//! nothing has run, the ticks thin out to three significant digits of the idle time. A round delay still ends within a millisecond.

mod panics;
mod relay;
mod scheduler;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::runtime::{Builder, EnterGuard, Runtime};

pub use self::relay::Relay;
use self::scheduler::Turn;
pub use self::scheduler::yield_once;
use crate::time::Time;
use crate::world::RunId;

/// A larger simulation has no runtime for each rank, so its programs cannot use tokio's tasks and timers.
pub const MAX_RANKS_WITH_TASKS: usize = 1024;

/// The resolution of tokio's timers.
const MILLISECOND: Time = 1_000_000;
/// Tokio's timers reach about two years ahead.
const FAR_AHEAD: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The tokio runtime of one process.
pub struct Tasks {
    /// Taken on drop.
    runtime: Option<Arc<Runtime>>,
    /// When the process started, and how far its runtime's clock has been moved.
    started: Time,
    clock: Time,
    /// When the program or a task last ran, and since when the tasks have not come to rest.
    active_at: Time,
    busy_since: Option<Time>,
    /// Each of the program's wakers has a clone of this.
    wakers: Arc<WakerState>,
    /// The waker of a poll that has not ended, and how many wakers were held before it.
    poll: Option<(Waker, usize)>,
    has_started_thread: Arc<AtomicBool>,
    /// The program's next poll is a repeat that nothing has asked for.
    is_repeating: bool,
}

#[derive(Default)]
struct WakerState {
    was_woken_from_outside: AtomicBool,
}

struct CountedWaker(RunId, usize, Arc<WakerState>);

impl Wake for CountedWaker {
    fn wake(self: Arc<Self>) {
        if self.0.with(|world| world.wake(self.1)).is_none() {
            self.2.was_woken_from_outside.store(true, Relaxed);
        }
    }
}

impl Tasks {
    /// A runtime that `has_timers` is for one process. The other kind is only there to refuse.
    pub fn new(now: Time, has_timers: bool) -> Self {
        let (mut builder, has_started_thread) =
            (Builder::new_current_thread(), Arc::new(AtomicBool::new(false)));
        if has_timers {
            builder.enable_time().start_paused(true);
        }
        let flag = Arc::clone(&has_started_thread);
        // This is the one hook that runs on the thread which calls `spawn_blocking`.
        builder.thread_name_fn(move || {
            flag.store(true, Relaxed);
            "tokio-blocking".to_owned()
        });
        Self {
            runtime: Some(Arc::new(scheduler::configure(&mut builder).build().expect("it needs no I/O"))),
            started: now,
            clock: now,
            active_at: now,
            busy_since: None,
            wakers: Arc::default(),
            poll: None,
            has_started_thread,
            is_repeating: false,
        }
    }

    fn runtime(&self) -> &Arc<Runtime> {
        self.runtime.as_ref().expect("only a drop takes it")
    }

    pub fn enter(&self) -> EnterGuard<'_> {
        self.runtime().enter()
    }

    pub fn id(&self) -> tokio::runtime::Id {
        self.runtime().handle().id()
    }

    /// Moves the runtime's clock to `now`. The timers that are then due fire in the next tick.
    pub fn catch_up(&mut self, now: Time) {
        let step = now - std::mem::replace(&mut self.clock, now);
        if step > 0 {
            self.advance(Duration::from_nanos(step));
        }
    }

    fn advance(&self, step: Duration) {
        let _context = self.enter();
        // Its first poll moves the clock. The rest only yields.
        let _ = std::pin::pin!(tokio::time::advance(step)).poll(&mut Context::from_waker(Waker::noop()));
    }

    /// The waker for a poll of the program. A poll that has blocked and now goes on keeps its waker.
    pub fn begin_poll(&mut self, run: RunId, node: usize) -> Waker {
        let held_before = self.wakers_held();
        let new = || (Arc::new(CountedWaker(run, node, Arc::clone(&self.wakers))).into(), held_before);
        self.poll.get_or_insert_with(new).0.clone()
    }

    /// Notes that the program awaits. Returns whether to poll it again unasked.
    ///
    /// That is for `yield_now` under `#[tokio::test]`. It leaves its waker with the test's runtime, which the
    /// simulation is blocking.
    pub fn end_poll(&mut self, now: Time) -> bool {
        let held_before = self.poll.take().map_or(0, |(_, held_before)| held_before);
        self.active_at = now;
        self.is_repeating = self.wakers_held() > if self.is_repeating { held_before } else { 0 };
        self.is_repeating
    }

    /// How many past polls of the program have left their waker with something that the simulator does not know.
    fn wakers_held(&self) -> usize {
        Arc::strong_count(&self.wakers) - 1 - usize::from(self.poll.is_some())
    }

    pub fn has_tasks(&self) -> bool {
        self.runtime().metrics().num_alive_tasks() > 0
    }

    /// Whether a task has been spawned or woken since the last tick.
    pub fn has_ready_task(&self) -> bool {
        self.runtime().metrics().global_queue_depth() > 0
    }

    /// Whether the process may be waiting for a timer.
    pub fn is_ticking(&self) -> bool {
        self.wakers_held() > 0 || self.has_tasks()
    }

    /// Fires the timers that are due, and runs the tasks until they rest or have had their share. Fails with the text
    /// of a task's panic.
    pub fn tick(&mut self, now: Time, relay: &mut Relay) -> Result<(), String> {
        self.catch_up(now);
        let turn = relay.run(self.runtime())?;
        if turn != Turn::Idle {
            self.active_at = now;
        }
        self.busy_since = (turn == Turn::Busy).then(|| self.busy_since.unwrap_or(now));
        Ok(())
    }

    /// When the next tick is due, if one is needed.
    pub fn next_tick(&self, now: Time) -> Option<Time> {
        if let Some(since) = self.busy_since {
            // A task that spins costs a few hundred ticks in its first millisecond, as a spinning program does.
            return Some(now + (1 + (now - since) / 16).min(MILLISECOND));
        }
        if self.has_ready_task() {
            return Some(now + 1);
        }
        let idle_from = self.started + (self.active_at - self.started).next_multiple_of(MILLISECOND);
        let Some(idle) = now.checked_sub(idle_from) else { return self.is_ticking().then_some(idle_from) };
        let step = MILLISECOND * 10_u64.pow((idle / MILLISECOND).max(100).ilog10() - 2);
        self.is_ticking().then(|| idle_from.saturating_add((idle / step + 1).saturating_mul(step)))
    }

    /// What the process has done that the simulator cannot control, if anything.
    pub fn escape(&self) -> Option<&'static str> {
        if self.has_started_thread.load(Relaxed) {
            return Some(
                "has called tokio's spawn_blocking, perhaps through tokio::fs, which runs on a real thread",
            );
        }
        let is_woken = self.wakers.was_woken_from_outside.load(Relaxed);
        is_woken.then_some("was woken by another thread")
    }

    /// Whether the process waits for something that is not a timer of its own. This ruins its clock, so the run must be over.
    pub fn waits_for_no_timer(&mut self, relay: &mut Relay) -> bool {
        let held = self.wakers_held();
        self.advance(FAR_AHEAD);
        self.is_ticking() && relay.run(self.runtime()) == Ok(Turn::Idle) && self.wakers_held() == held
    }
}

/// Ends the tasks, as the end of `#[tokio::main]` does. A plain drop would panic within an async test.
impl Drop for Tasks {
    fn drop(&mut self) {
        self.runtime.take().and_then(Arc::into_inner).into_iter().for_each(Runtime::shutdown_background);
    }
}

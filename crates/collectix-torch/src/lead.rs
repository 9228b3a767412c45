//! Chooses which of the watcher's threads looks for the next call that has ended.
//!
//! One thread leads, and runs the futures' callbacks itself, so they run in order and no other thread is woken. But a
//! callback may wait for another future. So if the leader stays away for long, a thread that stands by takes over.

use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// How long the leader may be away.
const PATIENCE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Lead {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    leader: Option<ThreadId>,
    away_since: Option<Instant>,
    /// How often a leader has stepped away.
    absences: u64,
    /// A thread that stands by has seen no absence for a while, and sleeps until the next.
    has_sleeper: bool,
    is_closed: bool,
}

impl Lead {
    /// Blocks until this thread leads, or the lead is closed.
    pub fn acquire(&self) {
        let (me, mut state, mut seen) = (thread::current().id(), self.state.lock(), None);
        while state.leader.is_some_and(|leader| leader != me) && !state.is_closed {
            let absence = state.away_since.map(|since| since.elapsed());
            if absence.is_some_and(|absence| absence >= PATIENCE) {
                break;
            } else if seen.replace(state.absences) != Some(state.absences) || absence.is_some() {
                self.changed.wait_for(&mut state, PATIENCE - absence.unwrap_or_default());
            } else {
                state.has_sleeper = true;
                self.changed.wait(&mut state);
            }
        }
        (state.leader, state.away_since) = (Some(me), None);
    }

    /// The leader goes to run code that may block.
    pub fn step_away(&self) {
        let mut state = self.state.lock();
        state.away_since = Some(Instant::now());
        state.absences += 1;
        if std::mem::take(&mut state.has_sleeper) {
            self.changed.notify_all();
        }
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }
}

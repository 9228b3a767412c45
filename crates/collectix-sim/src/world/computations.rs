//! Computations, which take longer on a straggler and stand still on a paused rank.

use std::task::{Poll, Waker};

use super::events::Event;
use super::{Step, World};
use crate::time::{NEVER, Time};
use crate::trace::Span;

pub(super) struct Computation {
    rank: usize,
    started: Time,
    /// The work that was left at `since`, in nanoseconds at full speed.
    left: f64,
    since: Time,
    slowdown: f64,
    due: Time,
    waker: Option<Waker>,
}

impl World {
    /// Starts a computation of the running program, and returns its key.
    pub fn start_computation(&mut self, work: Time) -> Option<usize> {
        let (rank, now) = (self.polled?, self.now());
        let computation = Computation {
            rank,
            started: now,
            left: work as f64,
            since: now,
            slowdown: 1.0,
            due: 0,
            waker: None,
        };
        let key = self.computations.insert(computation);
        self.schedule_computation(key);
        Some(key)
    }

    pub fn poll_computation(&mut self, key: usize, waker: &Waker) -> Poll<()> {
        if self.computations[key].due <= self.now() {
            return Poll::Ready(());
        }
        self.computations[key].waker = Some(self.substitute(waker).unwrap_or_else(|| waker.clone()));
        Poll::Pending
    }

    pub fn remove_computation(&mut self, key: usize) {
        let Computation { rank, started, due, .. } = self.computations.remove(key);
        let end = due.min(self.now());
        self.trace.record(|| Span {
            rank,
            name: "compute".into(),
            detail: String::new(),
            start: started,
            end,
        });
    }

    /// Moves the ends of a rank's computations, because its pace has changed.
    pub(super) fn reschedule_computations(&mut self, rank: usize) {
        let running = self
            .computations
            .iter()
            .filter(|(_, computation)| computation.rank == rank && computation.due > self.now());
        for key in running.map(|(key, _)| key).collect::<Vec<_>>() {
            self.schedule_computation(key);
        }
    }

    pub(super) fn end_computation(&mut self, key: usize) -> Option<Step> {
        let now = self.now();
        let computation = self.computations.get_mut(key).filter(|computation| computation.due <= now)?;
        let (rank, waker) = (computation.rank, computation.waker.take()?);
        self.end_spin(rank);
        Some(Step::Wake(rank, waker))
    }

    fn schedule_computation(&mut self, key: usize) {
        let (now, computation) = (self.now(), &mut self.computations[key]);
        let node = &self.nodes[computation.rank];
        computation.left -= (now - computation.since) as f64 / computation.slowdown;
        (computation.since, computation.slowdown) =
            (now, if node.is_paused { f64::INFINITY } else { node.slowdown });
        computation.due = now.saturating_add((computation.left * computation.slowdown) as Time);
        let due = computation.due;
        // A computation that never ends must not count as activity, or it would hide a deadlock.
        if due != NEVER {
            self.schedule_activity(due, Event::Computation(key as u32));
        }
    }
}

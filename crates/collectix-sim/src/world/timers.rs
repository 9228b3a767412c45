//! Computations, which take longer on a straggler and stand still on a paused rank.

use std::task::{Poll, Waker};

use super::agenda::Event;
use super::{Step, World};
use crate::time::{NEVER, Time};
use crate::trace::Span;

pub(super) struct Timer {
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
    pub fn start_timer(&mut self, work: Time) -> Option<usize> {
        let (rank, now) = (self.polled?, self.now());
        let timer =
            Timer { rank, started: now, left: work as f64, since: now, slowdown: 1.0, due: 0, waker: None };
        let key = self.timers.insert(timer);
        self.book_timer(key);
        Some(key)
    }

    pub fn poll_timer(&mut self, key: usize, waker: &Waker) -> Poll<()> {
        let (now, timer) = (self.now(), &mut self.timers[key]);
        if timer.due <= now {
            return Poll::Ready(());
        }
        timer.waker = Some(waker.clone());
        Poll::Pending
    }

    pub fn remove_timer(&mut self, key: usize) {
        let Timer { rank, started, due, .. } = self.timers.remove(key);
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
    pub(super) fn repace(&mut self, rank: usize) {
        let running = self.timers.iter().filter(|(_, timer)| timer.rank == rank && timer.due > self.now());
        for key in running.map(|(key, _)| key).collect::<Vec<_>>() {
            self.book_timer(key);
        }
    }

    pub(super) fn ring_timer(&mut self, key: usize) -> Option<Step> {
        let now = self.now();
        let timer = self.timers.get_mut(key).filter(|timer| timer.due <= now)?;
        let (rank, waker) = (timer.rank, timer.waker.take()?);
        self.stir(rank);
        Some(Step::Wake(waker))
    }

    fn book_timer(&mut self, key: usize) {
        let (now, timer) = (self.now(), &mut self.timers[key]);
        let node = &self.nodes[timer.rank];
        timer.left -= (now - timer.since) as f64 / timer.slowdown;
        (timer.since, timer.slowdown) = (now, if node.is_paused { f64::INFINITY } else { node.slowdown });
        timer.due = now.saturating_add((timer.left * timer.slowdown) as Time);
        let due = timer.due;
        // One that never ends is no reason to think that a stall will.
        if due != NEVER {
            self.expect(due, Event::Timer(key as u32));
        }
    }
}

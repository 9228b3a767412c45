//! When each rank's program and scheduler run.

use collectix_core::recorder::Record;

use super::agenda::Event;
use super::pipes::PipeId;
use super::{Step, World};
use crate::time::{NEVER, Time};
use crate::trace::Span;

/// A program that spins is polled again after this fraction of the time that it has spun, so that it costs
/// a few hundred polls however long it waits.
const BACKOFF: Time = 16;

/// What has become of a rank's program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Running,
    Paused,
    Returned,
    Crashed,
}

pub(super) struct Node {
    has_returned: bool,
    pub has_crashed: bool,
    /// Its scheduler and transport have stopped.
    pub is_offline: bool,
    pub is_paused: bool,
    /// How many times as long its work takes.
    pub slowdown: f64,
    pub outgoing: Vec<PipeId>,
    poll_at: Time,
    spinning_since: Option<Time>,
    is_summoned: bool,
    /// When the scheduler wants to wake. That is put off at nearly every turn, so the agenda is told only
    /// if it has no earlier alarm.
    alarm_wanted: Time,
    alarm_booked: Time,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            has_returned: false,
            has_crashed: false,
            is_offline: false,
            is_paused: false,
            slowdown: 1.0,
            outgoing: Vec::new(),
            poll_at: 0,
            spinning_since: None,
            is_summoned: false,
            alarm_wanted: NEVER,
            alarm_booked: NEVER,
        }
    }
}

impl Node {
    fn life(&self) -> Life {
        match self {
            Self { has_returned: true, .. } => Life::Returned,
            Self { has_crashed: true, .. } => Life::Crashed,
            Self { is_paused: true, .. } => Life::Paused,
            _ => Life::Running,
        }
    }
}

/// # Programs
impl World {
    pub fn lives(&self) -> Vec<Life> {
        self.nodes.iter().map(Node::life).collect()
    }

    /// Always a little later, so that no loop of wake-ups can stop the clock.
    pub(super) fn wake(&mut self, rank: usize) {
        let (now, node) = (self.now(), &mut self.nodes[rank]);
        let spun = match self.polled == Some(rank) {
            true => now - *node.spinning_since.get_or_insert(now),
            false => 0,
        };
        let at = now.saturating_add(1 + spun / BACKOFF);
        if at < node.poll_at {
            node.poll_at = at;
            self.agenda.book(at, Event::Poll(rank as u32));
        }
    }

    /// Has the running program polled at a moment, and returns whether that is still to come.
    pub fn wake_at(&mut self, at: Time) -> bool {
        let Some(rank) = self.polled.filter(|_| at > self.now()) else { return false };
        if at != NEVER {
            self.expect(at, Event::Poll(rank as u32));
        }
        true
    }

    /// Something has happened that a spinning program may have been waiting for.
    pub(super) fn stir(&mut self, rank: usize) {
        if self.nodes[rank].spinning_since.take().is_some() && self.polled != Some(rank) {
            self.wake(rank);
        }
    }

    pub(super) fn begin_poll(&mut self, rank: usize) -> Option<Step> {
        self.nodes[rank].poll_at = NEVER;
        self.polled = (self.nodes[rank].life() == Life::Running).then_some(rank);
        self.polled.map(Step::Poll)
    }

    pub fn end_poll(&mut self, rank: usize, has_returned: bool) {
        self.polled = None;
        let node = &mut self.nodes[rank];
        if node.poll_at == NEVER {
            node.spinning_since = None;
        }
        if has_returned {
            node.has_returned = true;
            (self.unfinished, self.last_return) = (self.unfinished - 1, self.now());
        }
    }

    pub(super) fn crash(&mut self, rank: usize) {
        let node = &mut self.nodes[rank];
        self.unfinished -= usize::from(!node.has_returned && !node.has_crashed);
        node.has_crashed = true;
        for pipe in node.outgoing.clone() {
            self.discard_unlaunched(pipe);
        }
        self.hang_up(rank);
    }

    pub(super) fn note_call(&mut self, rank: usize, record: &Record, has_succeeded: bool, took: Time) {
        let (now, signature) = (self.now(), record.signature);
        self.trace.digest([now, rank as u64, signature.method.into(), has_succeeded.into()]);
        self.trace.record(|| Span {
            rank,
            name: signature.method().map(|method| method.to_string()).unwrap_or_default(),
            detail: format!(
                "{signature} at {}{}",
                record.origin,
                if has_succeeded { "" } else { ", failed" }
            ),
            start: now - took,
            end: now,
        });
        self.stir(rank);
    }
}

/// # Schedulers
impl World {
    pub fn wake_scheduler(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.nodes[rank].is_summoned, true) {
            self.agenda.book_in(0, Event::NextWake(rank as u32));
        }
    }

    pub fn set_alarm(&mut self, rank: usize, at: Time) {
        let node = &mut self.nodes[rank];
        node.alarm_wanted = at;
        if at < node.alarm_booked {
            node.alarm_booked = at;
            self.agenda.book(at, Event::Alarm(rank as u32));
        }
    }

    pub(super) fn ring_alarm(&mut self, rank: usize) {
        let (now, node) = (self.now(), &mut self.nodes[rank]);
        if node.alarm_booked <= now {
            node.alarm_booked = NEVER;
            match node.alarm_wanted {
                later if later > now => self.set_alarm(rank, later),
                _ => self.wake_scheduler(rank),
            }
        }
    }

    pub(super) fn begin_turn(&mut self, rank: usize) -> Option<Step> {
        let node = &mut self.nodes[rank];
        node.is_summoned = false;
        (!node.is_offline).then_some(Step::NextWake(rank))
    }
}

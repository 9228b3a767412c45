//! When each rank's program and scheduler run.

use collectix_core::recorder::Record;

use super::connections::Connections;
use super::events::Event;
use super::pipes::PipeId;
use super::{Step, World};
use crate::time::{NEVER, Time};
use crate::trace::Span;

/// A program that spins is polled again after this fraction of the time that it has spun, so that it costs
/// a few hundred polls however long it waits.
const BACKOFF: Time = 16;

/// What has become of a rank's program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProgramState {
    Running,
    Paused,
    Returned,
    Crashed,
}

pub(super) struct Node {
    /// The rank that the process was started as.
    pub rank: u32,
    has_returned: bool,
    pub has_crashed: bool,
    /// Its scheduler has stopped.
    pub has_left: bool,
    /// Its scheduler and transport have stopped.
    pub is_offline: bool,
    pub is_paused: bool,
    /// How many times as long its work takes.
    pub slowdown: f64,
    pub connections: Connections,
    /// The pipe that leads to each peer.
    pub outgoing: Vec<(u32, PipeId)>,
    poll_at: Time,
    spinning_since: Option<Time>,
    is_turn_scheduled: bool,
    /// When the scheduler wants to wake. Nearly every turn puts that off, so an event is scheduled only if
    /// there is no earlier one.
    wake_wanted: Time,
    wake_scheduled: Time,
}

impl Node {
    pub fn new(node: usize, rank: usize) -> Self {
        Self {
            rank: rank as u32,
            connections: Connections::new(node),
            has_returned: false,
            has_crashed: false,
            has_left: false,
            is_offline: false,
            is_paused: false,
            slowdown: 1.0,
            outgoing: Vec::new(),
            poll_at: 0,
            spinning_since: None,
            is_turn_scheduled: false,
            wake_wanted: NEVER,
            wake_scheduled: NEVER,
        }
    }

    pub fn program_state(&self) -> ProgramState {
        match self {
            Self { has_returned: true, .. } => ProgramState::Returned,
            Self { has_crashed: true, .. } => ProgramState::Crashed,
            Self { is_paused: true, .. } => ProgramState::Paused,
            _ => ProgramState::Running,
        }
    }
}

/// # Programs
impl World {
    pub fn program_states(&self) -> Vec<ProgramState> {
        self.nodes.iter().map(Node::program_state).collect()
    }

    /// Has a rank's program polled. That is always a little later, so that a loop of wake-ups cannot stop the clock.
    pub fn wake(&mut self, rank: usize) {
        let (now, node) = (self.now(), &mut self.nodes[rank]);
        let spun = match self.polled == Some(rank) {
            true => now - *node.spinning_since.get_or_insert(now),
            false => 0,
        };
        let at = now.saturating_add(1 + spun / BACKOFF);
        if at < node.poll_at {
            node.poll_at = at;
            self.events.schedule(at, Event::Poll(rank as u32));
        }
    }

    /// Has the running program polled at a given time, and returns whether that time is in the future.
    pub fn wake_at(&mut self, at: Time) -> bool {
        let Some(rank) = self.polled.filter(|_| at > self.now()) else { return false };
        if at != NEVER {
            self.schedule_activity(at, Event::Poll(rank as u32));
        }
        true
    }

    /// Polls a spinning program soon, because what it waits for may have happened.
    pub(super) fn end_spin(&mut self, rank: usize) {
        if self.nodes[rank].spinning_since.take().is_some() && self.polled != Some(rank) {
            self.wake(rank);
        }
    }

    pub(super) fn begin_poll(&mut self, rank: usize) -> Option<Step> {
        self.nodes[rank].poll_at = NEVER;
        self.polled = (self.nodes[rank].program_state() == ProgramState::Running).then_some(rank);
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
        for (_, pipe) in node.outgoing.clone() {
            self.discard_unsent(pipe);
        }
        self.hang_up(rank);
        self.withdraw(rank);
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
        self.end_spin(rank);
    }
}

/// # Schedulers
impl World {
    pub fn wake_scheduler(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.nodes[rank].is_turn_scheduled, true) {
            self.events.schedule_in(0, Event::Turn(rank as u32));
        }
    }

    pub fn set_wake_time(&mut self, rank: usize, at: Time) {
        let node = &mut self.nodes[rank];
        node.wake_wanted = at;
        if at < node.wake_scheduled {
            node.wake_scheduled = at;
            self.events.schedule(at, Event::WakeTime(rank as u32));
        }
    }

    pub(super) fn check_wake_time(&mut self, rank: usize) {
        let (now, node) = (self.now(), &mut self.nodes[rank]);
        if node.wake_scheduled <= now {
            node.wake_scheduled = NEVER;
            match node.wake_wanted {
                later if later > now => self.set_wake_time(rank, later),
                _ => self.wake_scheduler(rank),
            }
        }
    }

    pub(super) fn begin_turn(&mut self, rank: usize) -> Option<Step> {
        let node = &mut self.nodes[rank];
        node.is_turn_scheduled = false;
        (!node.is_offline && !node.has_left).then_some(Step::Turn(rank))
    }
}

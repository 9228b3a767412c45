//! One turn of the Scheduler at the engine.

use std::time::Duration;

use futures::future::BoxFuture;

use super::lock::Guard;
use super::spin::{Limits, SpinOutcome, spin};
use super::{Engine, Rank};
use crate::transport::Wake;

/// How long a turn lasts at most, so that the other actors of the thread get theirs.
const TURN: Duration = Duration::from_micros(500);
/// How soon a Scheduler that is watching takes over from a caller that has walked away.
const WATCH_INTERVAL: Duration = Duration::from_millis(1);

/// When the Scheduler takes its next turn, unless an event comes first.
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum NextWake {
    /// Not until it gets an event.
    Idle,
    /// As soon as the other actors of its thread have run.
    Busy,
    /// When one of the links is ready, or when the time is up.
    Sleep { links: Vec<BoxFuture<'static, ()>>, at_most: Duration },
    /// Never, because the rank's last group has ended.
    Ended,
}

impl NextWake {
    fn no_later_than(self, limit: Duration) -> Self {
        match self {
            Self::Idle => Self::Sleep { links: Vec::new(), at_most: limit },
            Self::Sleep { links, at_most } => Self::Sleep { links, at_most: at_most.min(limit) },
            Self::Busy | Self::Ended => self,
        }
    }
}

impl Rank {
    pub fn take_turn(&self) -> NextWake {
        let mut state = self.lock();
        state.handover.begin_turn();
        let mut next = if state.engine.is_idle() { NextWake::Idle } else { drive(&mut state) };
        state.slots.note_turn(matches!(next, NextWake::Busy));
        if let Some(held_for) = state.poll_flight_record() {
            next = next.no_later_than(held_for);
        } else {
            state.update(|_| ());
            if state.say_goodbye_if_ended() {
                next = NextWake::Ended;
            }
        }
        if state.handover.end_turn() {
            next = next.no_later_than(WATCH_INTERVAL);
        }
        let _dropped_outside_the_lock = std::mem::take(&mut state.unwanted);
        drop(state);
        next
    }
}

fn drive(state: &mut Guard) -> NextWake {
    let now_ns = state.read_clock();
    if state.burst.take_is_under_way(now_ns) && state.slots.are_all_unattended_and_short() {
        // The caller will soon drive its calls itself, and all together. Until then it needs the lock, and maybe this core.
        state.pass();
        state.leave_work();
        return NextWake::Sleep { links: Vec::new(), at_most: state.update(Engine::handle_timeout) };
    }
    let stall = if state.slots.has_handed_over() {
        state.policy.scheduler_for_future
    } else if state.slots.has_sleepers() || !state.engine.waits_on_buffered_links() {
        state.policy.scheduler
    } else {
        // Nobody is waiting, and the sockets' buffers keep the network busy while this thread sleeps.
        Duration::ZERO
    };
    let outcome =
        spin(state, Limits { slice: TURN, stall }, |state| state.engine.is_idle() || state.drivers > 0);
    state.read_clock();
    let at_most = state.update(Engine::handle_timeout);
    match outcome {
        _ if state.engine.is_idle() => NextWake::Idle,
        // A caller is driving, and will hand over when it stops.
        SpinOutcome::Reached => NextWake::Sleep { links: Vec::new(), at_most },
        SpinOutcome::OutOfTime(_) => NextWake::Busy,
        SpinOutcome::Stalled => watch_links(state, at_most),
    }
}

/// Asks every link that the engine waits for to wake the Scheduler.
fn watch_links(state: &mut Guard, at_most: Duration) -> NextWake {
    if state.pass() {
        return NextWake::Busy;
    }
    let mut waits: Vec<_> = state.engine.waits().iter().map(|wait| (wait.peer, wait.for_room)).collect();
    waits.sort_unstable();
    waits.dedup();
    let mut links = Vec::new();
    for (peer, for_room) in waits {
        if let Some(Wake::Ready(ready)) = state.engine.link(peer).map(|link| link.watch(for_room)) {
            links.push(ready);
        }
    }
    let at_most = state.engine.announce_sleep().map_or(at_most, |limit| limit.min(at_most));
    // What arrived just before the links were watched wakes nobody, so the engine looks once more.
    if state.pass() { NextWake::Busy } else { NextWake::Sleep { links, at_most } }
}

//! Spreads the news of a death, for calls that need the dead rank but do not wait for it directly.
//!
//! The news fails nothing by itself, because a rank that has done its part may exit with no farewell.

use std::sync::Arc;

use crate::control::ControlMessage;
use crate::engine::{Action, Engine};
use crate::fault::{DisconnectReason, Fault};
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;

/// How many deaths a rank passes on, so that a large job that exits with no farewells makes little noise.
const OBITUARY_LIMIT: usize = 16;

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Notes a death, and passes it on over every link if it is news.
    pub(in crate::engine) fn note_death(&mut self, dead: usize) {
        if dead == self.me || self.deaths.len() == OBITUARY_LIMIT || self.deaths.contains(&dead) {
            return;
        }
        self.deaths.push(dead);
        for (&peer, state) in &self.wire.peers {
            if peer != self.me && peer != dead && state.departure.is_none() {
                self.wire.actions.push(Action::Send(peer, ControlMessage::Died { peer: dead }));
            }
        }
    }

    /// Takes a member's word that these ranks died before it made a call. If that call cannot end
    /// anywhere before all have made it, they never finished it.
    pub(super) fn hear_of_deaths(&mut self, id: GroupId, seq: u32, dead: &[usize]) {
        let Some(queue) = self.groups.get(&id).map(|group| &group.queue) else { return };
        if queue.seq == seq
            && queue.jobs.front().is_some_and(|job| job.program.synchronises)
            && let Some(&peer) = dead.iter().find(|&&peer| queue.roster.rank_of(peer).is_some())
        {
            self.fail(id, Arc::new(Fault::Lost { peer, how: DisconnectReason::Died }));
        }
    }
}

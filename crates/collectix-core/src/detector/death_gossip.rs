//! Spreads the news of a death, for calls that need the dead rank but do not wait for it directly.
//!
//! The news fails nothing by itself, because a rank that has done its part may exit without a goodbye.

use super::{Detector, View};
use crate::control::ControlMessage;
use crate::fault::{DisconnectReason, Fault};
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;

/// How many deaths a rank passes on, so that a large job that exits without goodbyes makes little noise.
const DEATH_LIMIT: usize = 16;

impl Detector {
    /// Notes a death, and passes it on over every link if it is news.
    pub fn handle_death<L: Link + ?Sized, O>(&mut self, view: &mut View<L, O>, dead: usize) {
        if dead == view.me || self.deaths.len() == DEATH_LIMIT || self.deaths.contains(&dead) {
            return;
        }
        // News of a rank that no group has any more could only circle. A newcomer whose admission was lost knows other
        // processes by the members' world ranks, so it keeps quiet until it has been confirmed.
        let mut rosters = view.groups.open.values().map(|group| &group.queue.roster).peekable();
        let is_unconfirmed = rosters.peek().is_some() && rosters.all(|roster| roster.transition.is_some());
        if is_unconfirmed || view.groups.is_former_member(dead) {
            return;
        }
        self.deaths.push(dead);
        for peer in view.mux.connected_peers(view.me).filter(|&peer| peer != dead) {
            view.send(peer, ControlMessage::Died { peer: dead });
        }
    }
}

/// A member says that these ranks died before it made call `seq`. If that call can end nowhere before all ranks have
/// made it, then the dead ranks never finished it, and it cannot succeed.
pub fn handle_outlived<L: ?Sized, O: Operation>(
    view: &mut View<L, O>,
    id: GroupId,
    seq: u32,
    dead: &[usize],
) {
    if let Some(group) = view.groups.open.get(&id)
        && group.queue.seq() == seq
        && group.queue.calls().front().is_some_and(|call| call.synchronises())
        && let Some(&peer) = dead.iter().find(|&&peer| group.has_member(peer))
    {
        view.fail(id, Fault::Lost { peer, how: DisconnectReason::Died });
    }
}

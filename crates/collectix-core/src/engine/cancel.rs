//! Ends transfers early: those that the program abandons or cancels, and those that fail alone.

use rustc_hash::FxHashMap;

use super::{Action, Engine};
use crate::control::ControlMessage;
use crate::fault::Fault;
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;
use crate::p2p::OfferId;
use crate::transfer::TransferId;

impl<L: Link + ?Sized, O: Operation> Engine<L, O> {
    /// Notes that nobody wants a transfer's result. A watch or a wait for a signal ends at once, since no peer depends on
    /// it. A receive that has no message yet ends when its group is closed, or it would keep this rank from leaving.
    pub fn abandon(&mut self, id: TransferId) {
        let is_closing = self.groups.open.get(&id.group).is_some_and(|group| group.is_closing);
        self.dispatcher.abandon(id, is_closing);
        self.apply_transfer_events();
    }

    /// Cancels a send or a receive, unless it has been matched. A send that has been offered ends only when its receiver
    /// has answered.
    pub fn cancel(&mut self, id: TransferId) {
        self.dispatcher.cancel(id).into_iter().for_each(|offer| self.retract(offer));
        self.apply_transfer_events();
    }

    pub(super) fn fail_alone(&mut self, group: GroupId, faults: FxHashMap<u64, Fault>) {
        self.dispatcher.fail_alone(group, faults).into_iter().for_each(|offer| self.retract(offer));
        self.apply_transfer_events();
    }

    /// Takes a peer's wish to retract its offer.
    pub(super) fn handle_retract(&mut self, (peer, offer): OfferId) {
        if !self.dispatcher.handle_retract((peer, offer)) {
            return;
        }
        match peer == self.me {
            true => self.dispatcher.handle_retracted((peer, offer)),
            false => self.actions.push(Action::Send(peer, ControlMessage::Retracted { offer })),
        }
    }

    fn retract(&mut self, (peer, offer): OfferId) {
        match peer == self.me {
            true => self.handle_retract((peer, offer)),
            false => self.actions.push(Action::Send(peer, ControlMessage::Retract { offer })),
        }
    }
}

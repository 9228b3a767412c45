//! The engine's part in symmetric memory: the accesses that travel as frames, and the waits.

use super::{Action, Engine};
use crate::control::ControlMessage;
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;
use crate::rma::Exposed;

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Lets peers reach a window by its number, or with `None` no longer.
    pub fn expose(&mut self, group: GroupId, number: u64, window: Option<Exposed>) {
        self.mail.expose((group, number), window.filter(|_| self.groups.contains_key(&group)));
    }

    /// Reads every link for accesses from now on, until the group fails or is closed.
    pub fn serve(&mut self, id: GroupId) {
        if self.groups.get(&id).is_some_and(|group| group.fault.is_none()) {
            self.mail.serve(id);
        }
    }

    /// Ends a wait for a signal in the next pass, since no peer needs it. Returns whether there is such a one.
    pub fn cancel_signal_wait(&mut self, is_it: impl Fn(&M) -> bool) -> bool {
        self.mail.cancel_signal_wait(is_it)
    }

    /// Has those who write this rank's signals directly wake it. One more pass must follow before it sleeps.
    pub fn announce_sleep(&self) {
        self.mail.announce_sleep();
    }

    /// Wakes a peer that has announced its sleep. Any notice has it take a turn.
    pub fn wake_peer(&mut self, peer: usize) {
        if peer != self.me {
            self.wire.dial(peer);
            self.wire.actions.push(Action::Send(peer, ControlMessage::Heartbeat));
        }
    }
}

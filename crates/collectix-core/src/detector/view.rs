//! How the detector and membership meet the rest of the engine: they read a [`View`], and return [`Verdict`]s.

use std::sync::Arc;

use super::Timers;
use crate::control::ControlMessage;
use crate::fault::Fault;
use crate::finished::Finished;
use crate::frame::GroupId;
use crate::group::Groups;
use crate::mux::Mux;
use crate::recorder::Recorder;

/// What the engine is asked to do. It applies verdicts in order.
pub enum Verdict<O> {
    Dial(usize),
    Send(usize, ControlMessage),
    /// Fail a group, which this rank may have yet to open.
    Fail(GroupId, Arc<Fault>),
    /// Bring the deadlines of a group's stalled calls near.
    ShortenDeadlines(GroupId),
    Finish(Finished<O>),
}

/// The engine's state, which cannot be changed through this, and the place for what is concluded from it.
pub struct View<'a, L: ?Sized, O> {
    pub me: usize,
    pub now_ns: u64,
    pub groups: &'a Groups<O>,
    pub mux: &'a Mux<L>,
    pub recorder: &'a Recorder,
    /// The calls that have ended, and are not yet in the recorder.
    pub finished: &'a [Finished<O>],
    /// Some group has a collective or a transfer pending.
    pub is_busy: bool,
    pub timers: &'a mut Timers,
    pub verdicts: Vec<Verdict<O>>,
}

impl<L: ?Sized, O> View<'_, L, O> {
    pub fn send(&mut self, peer: usize, message: ControlMessage) {
        self.verdicts.push(Verdict::Send(peer, message));
    }

    pub fn dial(&mut self, peer: usize) {
        self.verdicts.push(Verdict::Dial(peer));
    }

    pub fn fail(&mut self, group: GroupId, fault: Fault) {
        self.verdicts.push(Verdict::Fail(group, Arc::new(fault)));
    }
}

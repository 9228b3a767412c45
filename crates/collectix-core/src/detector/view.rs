//! How the detector and membership meet the rest of the engine: they read a [`View`], and return [`Verdict`]s.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Timers;
use crate::control::{ControlMessage, Decision};
use crate::fault::Fault;
use crate::finished::Finished;
use crate::frame::GroupId;
use crate::group::Groups;
use crate::growth::Sizes;
use crate::mux::Mux;
use crate::recorder::{Record, Recorder};

/// What the engine is asked to do. It applies verdicts in order.
pub enum Verdict<O> {
    Dial(usize),
    Send(usize, ControlMessage),
    /// Fail a group, which this rank may have yet to open.
    Fail(GroupId, Arc<Fault>),
    /// Bring the deadlines of a group's stalled calls near.
    ShortenDeadlines(GroupId),
    Finish(Finished<O>),
    Regroup(Regrouping<O>),
    /// Fail some of a group's sends and receives, by their serials, and not the group.
    FailAlone(GroupId, FxHashMap<u64, Fault>),
    ReportLongWait(LongWait),
}

/// A `shrink` or a `grow` whose agreement in `group` has ended with a decision that includes this rank.
pub struct Regrouping<O> {
    pub group: GroupId,
    pub decision: Arc<Decision>,
    /// Absent for a `shrink`.
    pub sizes: Option<Sizes>,
    pub record: Record,
    pub operation: O,
}

/// A call that has waited for so long that the user should hear of it.
#[derive(Debug, PartialEq, Eq)]
pub struct LongWait {
    /// The file and the line that made the call.
    pub line: (&'static str, u32),
    /// What the call is, and whom it waits for.
    pub text: String,
    /// Whether the program has said that the call may wait for long.
    pub is_patient: bool,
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
    /// After how long a wait is reported, if ever.
    pub warn_after: Option<Duration>,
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

    /// Whether a call that has been still since then should be reported.
    pub fn has_waited_long(&mut self, since: Duration) -> bool {
        self.warn_after.is_some_and(|limit| self.timers.has_passed(since, limit))
    }

    pub fn report_long_wait(&mut self, record: &Record, is_patient: bool, why: impl Display) {
        let (Some(group), Some(time)) = (self.groups.open.get(&record.group), self.warn_after) else {
            return;
        };
        let (call, group, origin) = (record.name(), &group.queue.roster.name, record.origin);
        let text = format!("{call} on group \"{group}\" at {origin} has waited {time:?}: {why}");
        self.verdicts.push(Verdict::ReportLongWait(LongWait { line: origin.line(), text, is_patient }));
    }
}

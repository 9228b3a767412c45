//! The engine: runs every call of one rank over whatever links it is given.
//!
//! It has no thread, socket or clock. Its driver submits calls, calls [`Engine::poll_progress`] while that
//! returns true, sleeps on [`Engine::waits`] when it does not, and calls [`Engine::handle_timeout`] from time
//! to time while calls are pending. After any of these, the driver carries out the
//! [actions](Engine::poll_actions), and only then [reports](Engine::poll_finished) the finished calls: a
//! program may exit on an error, and its peers must have been told the cause by then.

mod account;
mod delegation;
mod diagnosis;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hollow;
mod lifecycle;
mod mail;
mod memory;
mod motion;
mod planner;
mod queue;
mod run;
mod segment;
mod sprint;
mod staging;
mod symmetric;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::diagnosis::{Alarm, MailWatch};
use self::lifecycle::{Group, Retired, Untold, has_ended};
use self::mail::{Delivery, Letter, Mail};
use self::motion::Verdict;
pub use self::planner::Refusal;
use self::queue::Job;
use self::run::Halt;
pub use self::wire::LinkWait;
use self::wire::Wire;
use crate::call::{Call, Options, Origin};
use crate::control::ControlMessage;
use crate::fault::{DisconnectReason, Fault};
use crate::frame::GroupId;
use crate::link::Link;
use crate::membership::Decision;
use crate::operation::Operation;
use crate::recorder::{Entry, Record, Recorder};
use crate::rma::RmaOp;
use crate::signature::{Method, Signature};

/// What the engine asks of its driver.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Open a link to this peer, and answer with [`Engine::handle_link`] or [`Engine::handle_disconnect`].
    Dial(usize),
    /// Send this peer a notice, once there is a link to it.
    Send(usize, ControlMessage),
    /// The group of this name has just failed, so now is the time for a [dump](Engine::dump).
    GroupFailed(Arc<str>, Arc<Fault>),
}

/// What a call asks for. Its arguments have been checked, and its peers are world ranks.
pub enum Request {
    /// A collective, which takes the next place in its group's order.
    Collective(Call),
    /// A send or a receive, as the signature says.
    Message {
        /// The tag stands in place of the root.
        signature: Signature,
        /// The other end, which a receive may leave open.
        peer: Option<usize>,
    },
    /// A one-sided call.
    Rma {
        /// How the call is recorded.
        signature: Signature,
        /// The target, which a wait for a signal does not have.
        peer: Option<usize>,
        /// What to do.
        op: Box<RmaOp>,
    },
    /// An agreement, with this rank's vote.
    Agree(bool),
    /// The agreement on who remains in the group.
    Shrink,
}

impl Request {
    /// How the call is recorded.
    pub fn signature(&self) -> Signature {
        match self {
            Self::Collective(call) => call.signature(),
            Self::Message { signature, .. } | Self::Rma { signature, .. } => *signature,
            Self::Agree(_) => Signature::bare(Method::Agree),
            Self::Shrink => Signature::bare(Method::Shrink),
        }
    }
}

impl From<Call> for Request {
    #[inline(always)]
    fn from(call: Call) -> Self {
        Self::Collective(call)
    }
}

/// On which group, with which options and from which source line a call is made.
pub struct Submission<'a> {
    /// A group that is open.
    pub group: GroupId,
    /// The timeout and the choice of algorithm.
    pub options: &'a Options,
    /// Where the user made the call.
    pub origin: Origin,
}

/// A call that has ended, with its memory.
pub struct Finished<M> {
    /// Which call it was.
    pub record: Record,
    /// What was submitted with the call.
    pub operation: M,
    /// How it ended.
    pub result: Result<Success, Box<Failure>>,
}

/// What a call yields beyond its memory.
#[derive(Debug)]
pub enum Success {
    /// Of a collective, nothing.
    Collective,
    /// Of a send or receive, the world rank at the other end.
    Peer(usize),
    /// Of an access, that this world rank has freed the buffer.
    Freed(usize),
    /// Of a wait, the index of a signal and its value.
    Signal(usize, u64),
    /// Of a motion, a decision that includes this rank.
    Decided(Arc<Decision>),
}

/// Why a call failed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The name of its group.
    pub group: Arc<str>,
    /// What is wrong with the group.
    pub fault: Arc<Fault>,
    /// The peers that the call was waiting for.
    pub(crate) awaited: Vec<usize>,
}

/// All the communication state of one rank.
pub struct Engine<L: ?Sized, M> {
    me: usize,
    now_ns: u64,
    alarm: Alarm,
    wire: Wire<L>,
    groups: FxHashMap<GroupId, Group<M>>,
    /// The groups that have collectives queued.
    active: SmallVec<[GroupId; 1]>,
    retired: VecDeque<Retired>,
    mail: Mail<M>,
    mail_watch: MailWatch,
    /// The motions that are being decided, by group and number.
    sitting: Vec<(GroupId, u64)>,
    verdicts: VecDeque<Verdict>,
    /// The first few ranks that were seen or said to have died.
    deaths: Vec<usize>,
    /// Why no call can run any more.
    collapse: Option<Arc<Fault>>,
    /// While this is set, no call is reported.
    untold: Option<Untold>,
    recorder: Recorder,
    spare_scratch: Vec<u8>,
    /// Failed calls whose memory is still being copied, and since when.
    draining: Vec<(Finished<M>, Option<Duration>)>,
    finished: Vec<Finished<M>>,
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// The engine of world rank `me`, with no groups or links.
    pub fn new(me: usize) -> Self {
        Self {
            me,
            now_ns: 0,
            alarm: Alarm::default(),
            wire: Wire::new(),
            groups: FxHashMap::default(),
            active: SmallVec::new(),
            retired: VecDeque::new(),
            mail: Mail::new(me),
            mail_watch: MailWatch::default(),
            sitting: Vec::new(),
            verdicts: VecDeque::new(),
            deaths: Vec::new(),
            collapse: None,
            untold: None,
            recorder: Recorder::default(),
            spare_scratch: Vec::new(),
            draining: Vec::new(),
            finished: Vec::new(),
        }
    }

    /// Sets the time in nanoseconds from any fixed moment. The time since it was last set is charged to
    /// the peers that the last pass waited for, and `on_wait` hears of each.
    #[inline]
    pub fn handle_time(&mut self, now_ns: u64, on_wait: impl FnMut(usize, u64)) {
        let elapsed_ns = now_ns.saturating_sub(self.now_ns);
        self.now_ns += elapsed_ns;
        if !self.waits().is_empty() && elapsed_ns > 0 && !self.is_idle() {
            self.wire.charge_waits(elapsed_ns, on_wait);
        }
    }

    /// Starts a call. A collective that is refused takes no number, and its operation comes back at once.
    #[inline]
    pub fn handle_call(
        &mut self,
        submission: &Submission,
        request: &Request,
        operation: M,
    ) -> Result<(), (M, Box<Refusal>)> {
        let &Submission { group, options, origin } = submission;
        let record = |peer: Option<usize>| Record {
            peer: peer.map(|peer| peer as u32),
            ..Record::new(group, request.signature(), origin, self.now_ns)
        };
        match *request {
            Request::Collective(ref call) => return self.submit(submission, call, operation),
            Request::Message { peer, .. } => {
                self.post(Letter { record: record(peer), timeout: options.timeout, memory: operation }, None)
            }
            Request::Rma { peer, ref op, .. } => self.post(
                Letter { record: record(peer), timeout: options.timeout, memory: operation },
                Some(RmaOp::clone(op)),
            ),
            Request::Agree(yes) => self.propose(record(None), Some(yes), options.timeout, operation),
            Request::Shrink => self.propose(record(None), None, options.timeout, operation),
        }
        Ok(())
    }

    #[inline]
    fn submit(
        &mut self,
        &Submission { group: id, options, origin }: &Submission,
        call: &Call,
        memory: M,
    ) -> Result<(), (M, Box<Refusal>)> {
        let group = self.groups.get_mut(&id).expect("calls are made on open groups");
        if let Some(fault) = &group.fault {
            self.finished.push(group.failure(
                Record::new(id, call.signature, origin, self.now_ns),
                memory,
                fault,
            ));
            return Ok(());
        }
        let queue = &mut group.queue;
        let program = match queue.plan(&mut self.wire, call, options) {
            Ok(program) => program,
            Err(refusal) => return Err((memory, refusal)),
        };
        if queue.jobs.is_empty() {
            self.active.push(id);
        }
        let record =
            Record { seq: Some(queue.next_seq()), ..Record::new(id, program.signature, origin, self.now_ns) };
        queue.jobs.push_back(Job {
            record,
            timeout: options.timeout,
            memory,
            program,
            is_between_stages: call.has_stages,
        });
        Ok(())
    }

    fn post(&mut self, letter: Letter<M>, errand: Option<RmaOp>) {
        let Record { group: id, signature, .. } = letter.record;
        let group = self.groups.get_mut(&id).expect("calls are made on open groups");
        if let Some(fault) = &group.fault {
            return self.finished.push(group.failure(letter.record, letter.memory, fault));
        }
        group.letters += 1;
        match errand {
            Some(errand) => self.mail.run(errand, letter),
            None if signature.method() == Some(Method::Send) => self.mail.send(letter),
            None => self.mail.recv(letter),
        }
    }

    /// Gives every pending call one bounded burst. Returns whether another pass may achieve more.
    #[inline]
    pub fn poll_progress(&mut self) -> bool {
        self.wire.activity.waits.clear();
        self.wire.activity.stirred = false;
        self.wire.flush();
        let mut moved = false;
        // Backwards, because a group that runs out of calls leaves the list.
        for index in (0..self.active.len()).rev() {
            moved |= self.advance(index);
        }
        if !self.mail.is_idle() {
            self.advance_mail();
        }
        moved |= self.wire.activity.stirred;
        if moved && self.active.len() > 1 {
            // Whichever group goes first gets the room in a busy link, so they take turns.
            self.active.rotate_left(1);
        }
        moved
    }

    /// Whether no call is pending.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.has_only_collectives()
    }

    #[inline]
    fn has_only_collectives(&self) -> bool {
        self.mail.is_idle() && self.sitting.is_empty() && self.untold.is_none() && self.draining.is_empty()
    }

    /// What the last pass was blocked on. A link may be listed more than once.
    pub fn waits(&self) -> &[LinkWait] {
        &self.wire.activity.waits
    }

    /// Whether the last pass was blocked, and only on links that are flushed into a buffer, as sockets are. Mail
    /// does not count, since a peer may be waiting for its answer.
    pub fn waits_on_buffered_links(&self) -> bool {
        let link = |wait: &LinkWait| self.wire.peers.get(&wait.peer)?.link.as_deref();
        self.mail.is_idle()
            && !self.waits().is_empty()
            && self.waits().iter().all(|wait| link(wait).is_some_and(|link| !link.is_in_memory()))
    }

    /// The link to a peer, if it is open and that peer may still send.
    pub fn link(&mut self, peer: usize) -> Option<&mut L> {
        self.wire.peers.get_mut(&peer)?.link.as_deref_mut()
    }

    /// Takes what the driver is asked to do.
    pub fn poll_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.wire.actions)
    }

    /// Whether the driver is asked to do anything.
    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.wire.actions.is_empty()
    }

    /// Whether there are calls to report.
    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty() && self.untold.is_none()
    }

    /// Hands over the calls that have ended, each with the nanoseconds from its making until now.
    #[inline]
    pub fn poll_finished(&mut self, mut receive: impl FnMut(Finished<M>, u64)) {
        for finished in self.finished.drain(..) {
            let (record, failure) = (finished.record, finished.result.as_ref().err().cloned());
            self.recorder.push(Entry { record, ended_ns: self.now_ns, failure });
            receive(finished, self.now_ns - record.made_ns);
        }
    }

    /// Takes a link that has opened, whichever side dialled. Returns whether a pass may now achieve more.
    pub fn handle_link(&mut self, peer: usize, link: Box<L>) -> bool {
        let state = self.wire.peer(peer);
        if state.departure.is_none() {
            state.link = Some(link);
        }
        // Only a collective always says which link it lacks.
        !self.has_only_collectives() || self.waits().iter().any(|wait| wait.peer == peer)
    }

    /// Drops every link.
    pub fn detach_all(&mut self) {
        self.wire.peers.values_mut().for_each(|peer| peer.link = None);
    }

    /// Notes that a peer is gone. What it sent before is still delivered, and the next tick fails
    /// the calls that need more of it. Returns whether this is news.
    pub fn handle_disconnect(&mut self, peer: usize, how: DisconnectReason) -> bool {
        if how == DisconnectReason::Died {
            self.note_death(peer);
        }
        self.wire.activity.has_departures = true;
        let departure = &mut self.wire.peer(peer).departure;
        let is_news = departure.is_none();
        // That a link broke says less than why.
        if matches!(departure, None | Some(DisconnectReason::Unreachable(_))) {
            *departure = Some(how);
        }
        is_news
    }

    #[inline]
    fn advance(&mut self, index: usize) -> bool {
        let id = self.active[index];
        let Some(group) = self.groups.get_mut(&id).filter(|group| !group.watch.is_disputed()) else {
            return false;
        };
        match group.queue.advance(&mut self.wire, &mut self.spare_scratch, &mut self.finished) {
            Ok(false) => return false,
            Ok(true) => {
                group.watch.note_progress();
                if group.queue.jobs.is_empty() {
                    self.active.swap_remove(index);
                    if group.is_closing {
                        self.retire_if_done(id);
                    }
                }
            }
            Err(halt) => self.halt(id, *halt),
        }
        true
    }

    #[cold]
    fn halt(&mut self, id: GroupId, halt: Halt) {
        match halt {
            Halt::Disagreement { peer, theirs, ours } => self.dispute(id, peer, &theirs, ours),
            Halt::Device(message) => self.fail(id, Arc::new(Fault::Device { peer: self.me, message })),
            Halt::Panic(panic) => {
                self.fail(id, Arc::new(Fault::Panic { peer: self.me, message: panic.message }))
            }
        }
    }

    #[inline(never)]
    fn advance_mail(&mut self) {
        self.mail.advance(&mut self.wire, |id| has_ended(&self.groups, &self.retired, id));
        for delivery in std::mem::take(&mut self.mail.deliveries) {
            self.wire.activity.stirred = true;
            match delivery {
                Delivery::Done(success, Letter { record, memory, .. }) => {
                    let id = record.group;
                    self.finished.push(Finished { record, operation: memory, result: Ok(success) });
                    if let Some(group) = self.groups.get_mut(&id) {
                        group.letters = group.letters.saturating_sub(1);
                        self.retire_if_done(id);
                    }
                }
                Delivery::Failed(id, fault) => self.fail(id, Arc::new(fault)),
            }
        }
    }
}

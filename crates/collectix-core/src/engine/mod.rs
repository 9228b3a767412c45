//! The engine: runs every call of one rank over whatever links it is given.
//!
//! It has no thread, socket or clock. Its driver submits calls, calls [`Engine::progress`] while that
//! returns true, sleeps on [`Engine::waits`] when it does not, and calls [`Engine::tick`] from time
//! to time while calls are pending. After any of these, the driver carries out the
//! [actions](Engine::actions), and only then reports the [finished](Engine::finished) calls: a
//! program may exit on an error, and its peers must have been told the cause by then.

mod diagnosis;
mod mail;
mod memory;
mod planner;
mod queue;
mod run;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::diagnosis::Watch;
pub use self::mail::Letter;
use self::mail::{Delivery, Mail};
pub use self::memory::Memory;
pub use self::planner::Unsuitable;
use self::queue::{Advance, Job, Queue};
use self::run::Halt;
pub use self::wire::Wait;
use self::wire::Wire;
use crate::call::{Call, Options, Origin};
use crate::fault::{Departure, Fault};
use crate::frame::GroupId;
use crate::link::Link;
use crate::notice::Notice;
use crate::recorder::{Record, Recorder};
use crate::roster::Roster;
use crate::signature::Signature;

/// How many closed groups a rank remembers, to answer peers that still wait in one.
const RETIRED_LIMIT: usize = 1024;

/// What the engine asks of its driver.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Open a link to this peer, and answer with [`Engine::attach`] or [`Engine::lose`].
    Dial(usize),
    /// Send this peer a notice, once there is a link to it.
    Tell(usize, Notice),
}

/// A call that has ended, with its memory.
pub struct Finished<M> {
    /// What was submitted with the call.
    pub memory: M,
    /// For a send or a receive, success names the other end as a world rank.
    pub result: Result<Option<usize>, Box<Failure>>,
}

/// A call that failed, and why.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The name of its group.
    pub group: Arc<str>,
    /// Its number, if it is a collective and was given one.
    pub seq: Option<u32>,
    /// The call.
    pub signature: Signature,
    /// What is wrong with the group.
    pub fault: Arc<Fault>,
}

struct Group<M> {
    queue: Queue<M>,
    watch: Watch,
    /// A group that has failed stays failed.
    fault: Option<Arc<Fault>>,
    letters: usize,
    /// The user has let go of it, and it ends with its last call.
    closing: bool,
}

/// What is remembered of a closed group.
struct Retired {
    id: GroupId,
    calls: u32,
    fault: Option<Arc<Fault>>,
}

/// All the communication state of one rank.
pub struct Engine<L: ?Sized, M> {
    me: usize,
    wire: Wire<L>,
    groups: FxHashMap<GroupId, Group<M>>,
    /// The groups that have calls queued.
    active: Vec<GroupId>,
    retired: VecDeque<Retired>,
    mail: Mail<M>,
    next_mail_probe: Duration,
    recorder: Recorder,
    spare_scratch: Vec<u8>,
    finished: Vec<Finished<M>>,
}

impl<L: Link + ?Sized, M: Memory> Engine<L, M> {
    /// The engine of world rank `me`, with no groups or links.
    pub fn new(me: usize) -> Self {
        Self {
            me,
            wire: Wire::new(),
            groups: FxHashMap::default(),
            active: Vec::new(),
            retired: VecDeque::new(),
            mail: Mail::new(me),
            next_mail_probe: Duration::ZERO,
            recorder: Recorder::default(),
            spare_scratch: Vec::new(),
            finished: Vec::new(),
        }
    }

    /// Makes a group ready for calls. Frames that peers have already sent for it are kept.
    pub fn open(&mut self, roster: Arc<Roster>) {
        let (id, queue) = (roster.id, Queue::new(roster));
        self.groups
            .insert(id, Group { queue, watch: Watch::default(), fault: None, letters: 0, closing: false });
    }

    /// Ends a group once its pending calls have ended.
    pub fn close(&mut self, id: GroupId) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.closing = true;
            self.retire_if_done(id);
        }
    }

    /// Queues a collective on an open group. A call that is refused takes no number.
    #[inline]
    pub fn submit(
        &mut self,
        id: GroupId,
        mut call: Call,
        options: &Options,
        origin: Origin,
        memory: M,
    ) -> Result<(), (M, Unsuitable)> {
        let group = self.groups.get_mut(&id).expect("calls are made on open groups");
        if let Some(fault) = &group.fault {
            self.finished.push(group.failure(memory, None, call.signature, fault));
            return Ok(());
        }
        let schedule = match group.queue.plan(&mut self.wire, &mut call, options) {
            Ok(schedule) => schedule,
            Err(unsuitable) => return Err((memory, unsuitable)),
        };
        if group.queue.jobs.is_empty() {
            self.active.push(id);
        }
        group.queue.push(call, schedule, *options, origin, memory);
        Ok(())
    }

    /// Starts a send on an open group.
    pub fn send(&mut self, letter: Letter<M>) {
        self.post(letter, Mail::send);
    }

    /// Starts a receive on an open group.
    pub fn recv(&mut self, letter: Letter<M>) {
        self.post(letter, Mail::recv);
    }

    /// Gives every pending call one bounded burst. Returns whether another pass may achieve more.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.wire.activity.waits.clear();
        self.wire.activity.stirred = false;
        self.wire.flush();
        let mut moved = false;
        // Backwards, because a group that runs out of calls leaves the list.
        for index in (0..self.active.len()).rev() {
            moved |= self.advance(self.active[index]);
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
        self.active.is_empty() && self.mail.is_idle()
    }

    /// Whether every group has been closed and has ended.
    pub fn is_deserted(&self) -> bool {
        self.groups.is_empty()
    }

    /// What the last pass was blocked on. A link may be listed more than once.
    pub fn waits(&self) -> &[Wait] {
        &self.wire.activity.waits
    }

    /// The link to a peer, if it is open and that peer may still send.
    pub fn link(&mut self, peer: usize) -> Option<&mut L> {
        self.wire.peers.get_mut(&peer)?.link.as_deref_mut()
    }

    /// Takes what the driver is asked to do.
    #[inline]
    pub fn actions(&mut self) -> std::vec::Drain<'_, Action> {
        self.wire.actions.drain(..)
    }

    /// Takes the calls that have ended.
    #[inline]
    pub fn finished(&mut self) -> std::vec::Drain<'_, Finished<M>> {
        self.finished.drain(..)
    }

    /// Whether there are actions or finished calls to take.
    #[inline]
    pub fn has_news(&self) -> bool {
        !(self.finished.is_empty() && self.wire.actions.is_empty())
    }

    /// Takes a link that has opened, whichever side dialled.
    pub fn attach(&mut self, peer: usize, link: Box<L>) {
        let state = self.wire.peer(peer);
        if state.departure.is_none() {
            state.link = Some(link);
        }
    }

    /// Drops every link.
    pub fn detach_all(&mut self) {
        self.wire.peers.values_mut().for_each(|peer| peer.link = None);
    }

    /// Notes that a peer is gone. What it sent before is still delivered, and the next tick fails
    /// the calls that need more of it.
    pub fn lose(&mut self, peer: usize, how: Departure) {
        let departure = &mut self.wire.peer(peer).departure;
        // That a link broke says less than why.
        if matches!(departure, None | Some(Departure::Unreachable(_))) {
            *departure = Some(how);
        }
    }

    /// Fails a group, here and on every member that can be told. The first fault stands.
    pub fn fail(&mut self, id: GroupId, fault: Arc<Fault>) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.fault.is_none()) else { return };
        group.fault = Some(Arc::clone(&fault));
        (group.watch, group.letters) = (Watch::default(), 0);
        for (&peer, state) in &self.wire.peers {
            if peer != self.me && state.departure.is_none() && group.queue.roster.rank_of(peer).is_some() {
                self.wire
                    .actions
                    .push(Action::Tell(peer, Notice::Failed { group: id, fault: Arc::clone(&fault) }));
            }
        }
        for job in group.queue.abandon().collect::<Vec<_>>() {
            self.recorder.push(job.record(id));
            self.finished.push(group.failure(job.memory, Some(job.seq), job.signature, &fault));
        }
        for letter in self.mail.withdraw(id) {
            self.finished.push(group.failure(letter.memory, None, letter.signature, &fault));
        }
        self.active.retain(|&active| active != id);
        self.wire.forget(id);
        self.retire_if_done(id);
    }

    /// Fails every group.
    pub fn fail_all(&mut self, fault: &Arc<Fault>) {
        self.groups
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.fail(id, Arc::clone(fault)));
    }

    #[inline]
    fn advance(&mut self, id: GroupId) -> bool {
        let Some(group) = self.groups.get_mut(&id).filter(|group| !group.watch.is_disputed()) else {
            return false;
        };
        match group.queue.advance(&mut self.wire, &mut self.spare_scratch) {
            Advance::Blocked => return false,
            Advance::Moved => group.watch.note_progress(),
            Advance::Finished(job) => {
                group.watch.note_progress();
                self.recorder.push(job.record(id));
                self.finished.push(Finished { memory: job.memory, result: Ok(None) });
                if group.queue.jobs.is_empty() {
                    self.active.retain(|&active| active != id);
                    if group.closing {
                        self.retire_if_done(id);
                    }
                }
            }
            Advance::Halted(Halt::Disagreement { peer, theirs, ours }) => {
                self.dispute(id, peer, &theirs, ours)
            }
            Advance::Halted(Halt::Panic(panic)) => {
                self.fail(id, Arc::new(Fault::Panic { peer: self.me, message: panic.message }));
            }
        }
        true
    }

    fn post(&mut self, letter: Letter<M>, start: fn(&mut Mail<M>, Letter<M>)) {
        let group = self.groups.get_mut(&letter.group).expect("calls are made on open groups");
        if let Some(fault) = &group.fault {
            self.finished.push(group.failure(letter.memory, None, letter.signature, fault));
        } else {
            group.letters += 1;
            start(&mut self.mail, letter);
        }
    }

    fn advance_mail(&mut self) {
        self.mail.advance(&mut self.wire, |id| has_ended(&self.groups, &self.retired, id));
        for delivery in std::mem::take(&mut self.mail.deliveries) {
            self.wire.activity.stirred = true;
            match delivery {
                Delivery::Done(Letter { group: id, peer, memory, .. }) => {
                    self.finished.push(Finished { memory, result: Ok(peer) });
                    if let Some(group) = self.groups.get_mut(&id) {
                        group.letters = group.letters.saturating_sub(1);
                        self.retire_if_done(id);
                    }
                }
                Delivery::Disagreement(id, fault) => self.fail(id, Arc::new(fault)),
            }
        }
    }

    fn retire_if_done(&mut self, id: GroupId) {
        let is_done = |group: &Group<M>| group.closing && group.letters == 0 && group.queue.jobs.is_empty();
        if self.groups.get(&id).is_some_and(is_done)
            && let Some(group) = self.groups.remove(&id)
        {
            if self.retired.len() == RETIRED_LIMIT {
                self.retired.pop_front();
            }
            self.retired.push_back(Retired { id, calls: group.queue.next_seq, fault: group.fault });
            self.mail.withdraw(id);
            self.wire.forget(id);
        }
    }
}

/// Whether a group has failed or been closed, as opposed to being open or yet to be opened.
fn has_ended<M>(groups: &FxHashMap<GroupId, Group<M>>, retired: &VecDeque<Retired>, id: GroupId) -> bool {
    match groups.get(&id) {
        Some(group) => group.fault.is_some(),
        None => retired.iter().any(|retired| retired.id == id),
    }
}

impl<M> Group<M> {
    fn failure(&self, memory: M, seq: Option<u32>, signature: Signature, fault: &Arc<Fault>) -> Finished<M> {
        let failure =
            Failure { group: Arc::clone(&self.queue.roster.name), seq, signature, fault: Arc::clone(fault) };
        Finished { memory, result: Err(Box::new(failure)) }
    }
}

impl<M> Job<M> {
    fn record(&self, group: GroupId) -> Record {
        Record { group, seq: self.seq, signature: self.signature, origin: self.origin }
    }
}

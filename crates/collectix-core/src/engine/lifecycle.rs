//! How a group opens, fails and is retired.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::diagnosis::Watch;
use super::motion::Session;
use super::queue::Queue;
use super::{Action, Engine, Failure, Finished};
use crate::control::ControlMessage;
use crate::fault::Fault;
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;
use crate::recorder::Record;
use crate::roster::Roster;

/// How many closed groups a rank remembers, to answer peers that still wait in one.
const RETIRED_LIMIT: usize = 1024;

/// How long reports are held back while a link opens to carry news of a failure.
const HOLD: Duration = Duration::from_millis(200);

/// Members that are owed news of a failure, and have no link yet.
pub(super) struct Untold {
    peers: Vec<usize>,
    since: Option<Duration>,
}

pub(super) struct Group<M> {
    pub queue: Queue<M>,
    pub watch: Watch,
    /// A group that has failed stays failed.
    pub fault: Option<Arc<Fault>>,
    /// How many sends and receives are pending.
    pub letters: usize,
    /// How many agreements this rank has called for.
    pub agreements: u64,
    /// The rank that the fault blames has voted since.
    pub is_blame_lifted: bool,
    pub sessions: FxHashMap<u64, Session<M>>,
    /// The user has let go of it, and it ends with its last call.
    pub is_closing: bool,
}

/// What is remembered of a closed group.
pub(super) struct Retired {
    pub id: GroupId,
    /// If not, it is only known to have failed, and this rank may yet open it.
    pub was_open: bool,
    pub next_seq: u32,
    pub fault: Option<Arc<Fault>>,
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Makes a group ready for calls. Frames that peers have already sent for it are kept.
    pub fn open(&mut self, roster: Arc<Roster>) {
        let (id, queue, fault) = (roster.id, Queue::new(roster), self.collapse.clone());
        let (watch, sessions) = Default::default();
        self.groups.insert(
            id,
            Group {
                queue,
                watch,
                fault,
                letters: 0,
                agreements: 0,
                is_blame_lifted: false,
                sessions,
                is_closing: false,
            },
        );
        let forewarned = self.retired.iter().position(|retired| retired.id == id);
        if let Some(fault) = forewarned.and_then(|index| self.retired.remove(index)?.fault) {
            self.fail(id, fault);
        }
    }

    /// Ends a group once its pending calls have ended.
    pub fn close(&mut self, id: GroupId) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.is_closing = true;
            self.retire_if_done(id);
        }
    }

    /// Whether every group has been closed and has ended.
    pub fn has_no_groups(&self) -> bool {
        self.groups.is_empty() && self.is_idle()
    }

    /// Fails a group, and ends even the motions that a failure leaves running.
    pub fn abort(&mut self, id: GroupId, fault: &Arc<Fault>) {
        self.fail(id, Arc::clone(fault));
        let Some(group) = self.groups.get_mut(&id) else { return };
        let calls: Vec<_> = group.sessions.values_mut().filter_map(|session| session.call.take()).collect();
        self.finished.extend(calls.into_iter().map(|(record, memory)| group.failure(record, memory, fault)));
        self.sitting.retain(|&(sitting, _)| sitting != id);
        self.retire_if_done(id);
    }

    /// Aborts every group, present and future, because this rank cannot be relied on any more.
    pub fn abort_all(&mut self, message: String) {
        let fault =
            Arc::clone(self.collapse.get_or_insert(Arc::new(Fault::Panic { peer: self.me, message })));
        self.untold = None;
        self.review_draining();
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.abort(id, &fault);
        }
    }

    /// Takes the news that a group has failed, which this rank may not have opened.
    pub fn handle_failure(&mut self, id: GroupId, fault: Arc<Fault>) {
        if self.groups.contains_key(&id) {
            self.fail(id, fault);
        } else if !has_ended(&self.groups, &self.retired, id) {
            self.retire(Retired { id, was_open: false, next_seq: 1, fault: Some(fault) });
            self.mail.withdraw(id);
        }
    }

    /// Lets reports out again once every member that is owed news has it, or cannot be given it.
    pub(super) fn review_untold(&mut self) {
        self.untold.take_if(|untold| {
            untold.peers.retain(|peer| self.wire.peers[peer].is_opening());
            untold.peers.is_empty() || self.alarm.has_lasted(&mut untold.since, HOLD)
        });
    }

    /// Fails a group, here and on every member that can be told. The first fault stands.
    pub(super) fn fail(&mut self, id: GroupId, fault: Arc<Fault>) {
        let mut awaited = self.awaited(id);
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.fault.is_none()) else { return };
        group.fault = Some(Arc::clone(&fault));
        (group.watch, group.letters) = (Watch::default(), 0);
        // The links that happen to be open need not connect the members, but a tree over them does.
        let roster = &group.queue.roster;
        let relatives = [roster.rank.saturating_sub(1) / 2, 2 * roster.rank + 1, 2 * roster.rank + 2];
        for rank in relatives.into_iter().filter(|&rank| rank != roster.rank && rank < roster.size()) {
            self.wire.dial(roster.peer(rank));
        }
        for (&peer, state) in &self.wire.peers {
            if peer != self.me && state.departure.is_none() && roster.rank_of(peer).is_some() {
                self.wire.actions.push(Action::Send(
                    peer,
                    ControlMessage::Failed { group: id, fault: Arc::clone(&fault) },
                ));
                if state.is_opening() && self.collapse.is_none() {
                    self.untold.get_or_insert(Untold { peers: Vec::new(), since: None }).peers.push(peer);
                }
            }
        }
        self.wire.actions.push(Action::GroupFailed(Arc::clone(&group.queue.roster.name), Arc::clone(&fault)));
        let jobs = group
            .queue
            .abandon()
            .into_iter()
            .map(|job| (job.record, std::mem::take(&mut awaited), job.memory));
        let letters = self
            .mail
            .withdraw(id)
            .into_iter()
            .map(|letter| (letter.record, Vec::from_iter(letter.peer()), letter.memory));
        let calls = jobs
            .chain(letters)
            .map(|(record, awaited, memory)| group.failure_awaiting(record, memory, &fault, awaited));
        calls.collect::<Vec<_>>().into_iter().for_each(|call| self.give_up(call));
        self.active.retain(|active| *active != id);
        self.wire.forget(id);
        self.retire_if_done(id);
    }

    pub(super) fn retire_if_done(&mut self, id: GroupId) {
        if self.groups.get(&id).is_some_and(Group::is_done)
            && let Some(group) = self.groups.remove(&id)
        {
            self.bequeath(&group.queue.roster);
            self.retire(Retired { id, was_open: true, next_seq: group.queue.next_seq(), fault: group.fault });
            self.mail.withdraw(id);
            self.wire.forget(id);
        }
    }

    fn retire(&mut self, retired: Retired) {
        if self.retired.len() == RETIRED_LIMIT {
            self.retired.pop_front();
        }
        self.retired.push_back(retired);
    }
}

/// Whether a group has failed or been closed, as opposed to being open or yet to be opened.
pub(super) fn has_ended<M>(
    groups: &FxHashMap<GroupId, Group<M>>,
    retired: &VecDeque<Retired>,
    id: GroupId,
) -> bool {
    match groups.get(&id) {
        Some(group) => group.fault.is_some(),
        None => retired.iter().any(|retired| retired.id == id),
    }
}

impl<M: Operation> Group<M> {
    #[cold]
    pub fn failure(&self, record: Record, memory: M, fault: &Arc<Fault>) -> Finished<M> {
        self.failure_awaiting(record, memory, fault, Vec::new())
    }

    fn failure_awaiting(
        &self,
        record: Record,
        memory: M,
        fault: &Arc<Fault>,
        awaited: Vec<usize>,
    ) -> Finished<M> {
        let failure =
            Failure { group: Arc::clone(&self.queue.roster.name), fault: Arc::clone(fault), awaited };
        Finished { record, operation: memory, result: Err(Box::new(failure)) }
    }

    fn is_done(&self) -> bool {
        let has_motions = self.sessions.values().any(|session| session.call.is_some());
        self.is_closing && self.letters == 0 && self.queue.jobs.is_empty() && !has_motions
    }
}

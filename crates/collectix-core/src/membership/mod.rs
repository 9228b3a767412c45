//! How the members of a group decide one thing alike, whoever dies meanwhile.
//!
//! The lowest member that answers collects the votes, and gets the outcome chosen by single-decree
//! Paxos (Lamport, "Paxos Made Simple"). Every member whose process runs is an acceptor, whether or not
//! its program votes. Timeouts decide only who leads and who is waited for, never what is safe.
//!
//! Invariant: no two living members decide differently, provided that no living member is reported
//! dead. Ranks here are ranks of the group.

mod paxos;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::paxos::{Acceptor, Proposer, is_quorum};
pub use self::paxos::{Request, Response};

/// How long the members get to decide once the vote has closed: its own length, within these bounds.
const DELIBERATION: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(30));

/// The outcome of a vote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// The members that died or did not vote in time, in ascending order.
    pub missing: Vec<usize>,
    /// Those of them that are known to be dead, likewise.
    pub dead: Vec<usize>,
    /// Whether all the others voted yes.
    pub approved: bool,
}

/// A message between the members.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Word {
    /// Asks for a `Here`, and says how much longer the vote stays open.
    Hello { vote: Option<bool>, open_for: Duration },
    /// The answer, with the member's vote if it has cast one.
    Here { vote: Option<bool> },
    /// Beside a `Here`: the member has been in another call, which may be what keeps it from voting.
    Busy,
    /// From a proposer to an acceptor.
    Request(Request),
    /// From an acceptor to a proposer.
    Response(Response),
    /// The end of the matter.
    Decided(Arc<Decision>),
    /// The member is alive, but has forgotten the group and can take no part.
    Gone,
}

impl Word {
    /// Whether its lists are of ranks of the group in ascending order, and so no longer than the group.
    fn suits(&self, size: usize) -> bool {
        let is_sound = |ranks: &[usize]| {
            ranks.is_sorted_by(|a, b| a < b) && ranks.last().is_none_or(|&last| last < size)
        };
        let suits = |decision: &Decision| is_sound(&decision.missing) && is_sound(&decision.dead);
        match self {
            Self::Request(Request { value, dead, .. }) => {
                is_sound(dead) && value.iter().all(|value| suits(value))
            }
            Self::Response(response) => response.accepted.iter().all(|(_, value)| suits(value)),
            Self::Decided(decision) => suits(decision),
            Self::Hello { .. } | Self::Here { .. } | Self::Busy | Self::Gone => true,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    #[default]
    Awaited,
    /// It has been waited for elsewhere, so its vote is taken only if it is prompt.
    Doubted,
    /// It may be alive, but will not vote.
    Excused,
    Dead,
}

#[derive(Clone, Copy, Default)]
struct Member {
    standing: Standing,
    vote: Option<bool>,
    was_busy: bool,
    hailed_at: Option<Duration>,
    /// When the first of the unanswered hellos was sent.
    silent_since: Option<Duration>,
}

impl Member {
    fn is_answering(&self, sitting: &Sitting, now: Duration) -> bool {
        self.silent_since.is_none_or(|since| now - since < 2 * sitting.interval)
    }
}

/// One member's part in one decision.
pub struct Council {
    me: usize,
    size: usize,
    /// Only the members that there is something to say about.
    members: BTreeMap<usize, Member>,
    /// How long the vote stays open from the next step on, if that has just been learnt.
    open_for: Option<Duration>,
    sitting: Option<Sitting>,
    /// This member, and those that it has heard from.
    heard: BTreeSet<usize>,
    /// When this member, as the leader, first had a quorum within reach and no vote to wait for.
    ready_since: Option<Duration>,
    acceptor: Acceptor,
    proposer: Proposer,
    decision: Option<Arc<Decision>>,
    outbox: Vec<(usize, Word)>,
}

#[derive(Clone, Copy)]
struct Sitting {
    vote_closes: Duration,
    gives_up: Duration,
    /// How often to repeat a question.
    interval: Duration,
}

impl Council {
    /// A council that only answers, until it is given a vote or is asked to lead.
    pub fn new(me: usize, size: usize) -> Self {
        let (members, open_for, sitting, ready_since, acceptor, decision, outbox) = Default::default();
        let (heard, proposer) = (BTreeSet::from([me]), Proposer::new(me, size));
        Self {
            me,
            size,
            members,
            open_for,
            sitting,
            heard,
            ready_since,
            acceptor,
            proposer,
            decision,
            outbox,
        }
    }

    /// Casts this member's vote, unless it has, and gives the others `patience` to cast theirs.
    pub fn vote(&mut self, yes: bool, patience: Duration) {
        self.member(self.me).vote.get_or_insert(yes);
        self.members.values_mut().for_each(|member| member.hailed_at = None);
        self.convene(patience);
    }

    /// Notes that this member is in another call. That may be waiting for the very member that the vote
    /// waits for, so this one is given some overtime.
    pub fn note_busy(&mut self) {
        self.member(self.me).was_busy = true;
    }

    /// Notes that a timeout has blamed a member.
    pub fn doubt(&mut self, rank: usize) {
        self.demote(rank, Standing::Doubted);
    }

    /// Stops waiting for a member's vote.
    pub fn excuse(&mut self, rank: usize) {
        self.demote(rank, Standing::Excused);
    }

    /// Notes that a member's process has ended. This must be certain.
    pub fn bury(&mut self, rank: usize) {
        self.demote(rank, Standing::Dead);
    }

    /// Notes that these members' processes have ended, perhaps after going on without this one. If they were
    /// enough to do so, their end does not entitle it to go on without them.
    pub fn bury_unless_quorate(&mut self, ranks: &BTreeSet<usize>) {
        let standing = if is_quorum(ranks, &[], self.size) { Standing::Excused } else { Standing::Dead };
        ranks.iter().for_each(|&rank| self.demote(rank, standing));
    }

    /// The decision, once it is known here.
    pub fn decision(&self) -> Option<&Arc<Decision>> {
        self.decision.as_ref()
    }

    /// Whether [`step`](Self::step) has anything to do.
    pub fn is_sitting(&self) -> bool {
        self.decision.is_none() && (self.sitting.is_some() || self.open_for.is_some())
    }

    /// The members that have been asked and have neither answered nor died.
    pub fn silent(&self) -> Vec<usize> {
        let is_silent = |member: &Member| member.standing != Standing::Dead && member.silent_since.is_some();
        self.members.iter().filter(|(_, member)| is_silent(member)).map(|(&rank, _)| rank).collect()
    }

    /// Takes the words to send.
    pub fn outbox(&mut self) -> std::vec::Drain<'_, (usize, Word)> {
        self.outbox.drain(..)
    }

    /// Takes a word from another member.
    pub fn hear(&mut self, from: usize, word: Word) {
        // The dead are not listened to, because a quorum may have been formed without them.
        if self.member(from).standing == Standing::Dead || !word.suits(self.size) {
            return;
        }
        self.member(from).silent_since = None;
        self.heard.insert(from);
        if let Some(decision) = &self.decision {
            if matches!(word, Word::Hello { .. } | Word::Request(_)) {
                self.outbox.push((from, Word::Decided(Arc::clone(decision))));
            }
            return;
        }
        match word {
            Word::Hello { vote, open_for } => {
                self.note_vote(from, vote);
                if from > self.me {
                    self.convene(open_for);
                }
                let Member { vote, was_busy, .. } = *self.member(self.me);
                self.outbox.push((from, Word::Here { vote }));
                self.outbox.extend((was_busy && vote.is_none()).then_some((from, Word::Busy)));
            }
            Word::Busy => self.member(from).was_busy = true,
            Word::Here { vote } => self.note_vote(from, vote),
            Word::Request(request) => {
                request.dead.iter().for_each(|&rank| self.bury(rank));
                self.outbox.push((from, Word::Response(self.acceptor.answer(request))));
            }
            Word::Response(response) => self.proposer.hear(from, response),
            Word::Decided(decision) => self.decision = Some(decision),
            Word::Gone => self.excuse(from),
        }
    }

    /// Does what is due. Call it after every change, and again within the time that it returns. It
    /// returns nothing once the council has stopped sitting, with a decision or without.
    pub fn step(&mut self, now: Duration) -> Option<Duration> {
        let sitting = self.sit(now)?;
        let is_leading = (0..self.me).all(|rank| !self.may_lead(rank, &sitting, now));
        if is_leading {
            self.lead(&sitting, now);
        }
        if self.decision.is_some() || now >= sitting.gives_up {
            self.sitting = None;
        }
        self.sitting.map(|sitting| sitting.interval / 2)
    }

    fn sit(&mut self, now: Duration) -> Option<Sitting> {
        if let Some(open_for) = self.open_for.take() {
            let vote_closes = now.saturating_add(open_for);
            let gives_up = vote_closes.saturating_add(open_for.clamp(DELIBERATION.0, DELIBERATION.1));
            let interval = (open_for / 8).clamp(Duration::from_millis(25), Duration::from_millis(200));
            let sitting = self.sitting.get_or_insert(Sitting { vote_closes, gives_up, interval });
            sitting.vote_closes = sitting.vote_closes.min(vote_closes);
            // The member that convened it may have had more patience than this one.
            sitting.gives_up = sitting.gives_up.min(vote_closes.saturating_add(DELIBERATION.1));
        }
        self.sitting.filter(|_| self.decision.is_none())
    }

    /// Hails a lower member, and returns whether it is to be followed.
    fn may_lead(&mut self, rank: usize, sitting: &Sitting, now: Duration) -> bool {
        if self.member(rank).standing != Standing::Awaited {
            return false;
        }
        self.hail(rank, sitting, now);
        self.member(rank).is_answering(sitting, now)
    }

    fn lead(&mut self, sitting: &Sitting, now: Duration) {
        let (mut is_complete, mut is_overtime_due) = (true, false);
        for rank in 0..self.size {
            let member @ Member { standing, vote, was_busy, .. } = *self.member(rank);
            let is_awaited = vote.is_none() && standing == Standing::Awaited;
            is_complete &= !is_awaited;
            is_overtime_due |= is_awaited && was_busy && member.is_answering(sitting, now);
            if rank != self.me && vote.is_none() && standing != Standing::Dead {
                self.hail(rank, sitting, now);
            }
        }
        let overtime =
            if is_overtime_due { (sitting.gives_up - sitting.vote_closes) / 2 } else { Duration::ZERO };
        if !is_complete && now < sitting.vote_closes.saturating_add(overtime) {
            return;
        }

        let dead = self.members.iter().filter(|(_, member)| member.standing == Standing::Dead);
        let dead: Vec<usize> = dead.map(|(&rank, _)| rank).collect();
        if !self.may_leave_out_the_rest(&dead, sitting, now) {
            return;
        }
        let votes =
            || self.members.values().map(|member| member.vote.filter(|_| member.standing != Standing::Dead));
        let missing = votes().enumerate().filter(|(_, vote)| vote.is_none()).map(|(rank, _)| rank).collect();
        let own =
            Arc::new(Decision { missing, dead: dead.clone(), approved: votes().flatten().all(|yes| yes) });
        let living = (0..self.size).filter(|rank| *rank != self.me && dead.binary_search(rank).is_err());

        while let Some(request) = self.proposer.next_request(&own, &dead, now, sitting.interval) {
            self.outbox.extend(living.clone().map(|rank| (rank, Word::Request(request.clone()))));
            self.proposer.hear(self.me, self.acceptor.answer(request));
        }
        if let Some(decision) = self.proposer.chosen() {
            self.outbox.extend(living.map(|rank| (rank, Word::Decided(Arc::clone(&decision)))));
            self.decision = Some(decision);
        }
    }

    /// A leader that was cut off has given up on members that are well. So it proposes nothing until it
    /// reaches a quorum, and then gives the others' votes the time to arrive.
    fn may_leave_out_the_rest(&mut self, dead: &[usize], sitting: &Sitting, now: Duration) -> bool {
        let is_settled = |member: &Member| member.vote.is_some() || member.standing >= Standing::Excused;
        let reached = self.heard.iter().filter(|rank| self.members[rank].is_answering(sitting, now));
        self.members.values().all(is_settled)
            || is_quorum(&reached.copied().collect(), dead, self.size)
                && now - *self.ready_since.get_or_insert(now) >= sitting.interval
    }

    fn hail(&mut self, rank: usize, sitting: &Sitting, now: Duration) {
        let vote = self.member(self.me).vote;
        let member = self.member(rank);
        if member.hailed_at.is_none_or(|at| now - at >= sitting.interval) {
            member.hailed_at = Some(now);
            member.silent_since.get_or_insert(now);
            self.outbox.push((rank, Word::Hello { vote, open_for: sitting.vote_closes.saturating_sub(now) }));
        }
    }

    fn convene(&mut self, open_for: Duration) {
        self.open_for = Some(self.open_for.map_or(open_for, |earlier| earlier.min(open_for)));
    }

    fn note_vote(&mut self, rank: usize, vote: Option<bool>) {
        let member = self.member(rank);
        member.vote = member.vote.or(vote);
    }

    fn demote(&mut self, rank: usize, standing: Standing) {
        if rank != self.me && rank < self.size {
            let member = self.member(rank);
            member.standing = member.standing.max(standing);
        }
    }

    fn member(&mut self, rank: usize) -> &mut Member {
        self.members.entry(rank).or_default()
    }
}

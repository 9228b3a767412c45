//! Runs a [`Council`] for each agreement and for the shrinking of a group. These work on a group that
//! has failed, because they use only notices.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Action, Engine, Finished, Success};
use crate::operation::Operation;

use crate::control::ControlMessage;
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank};
use crate::frame::GroupId;
use crate::link::Link;
use crate::membership::{Council, Decision, Word};
use crate::recorder::Record;
use crate::roster::Roster;

/// The number of a group's one shrinking. Agreements count from zero.
const SHRINK: u64 = u64::MAX;
/// How far ahead of this rank's own agreements those of others are followed.
const LOOKAHEAD: u64 = 1024;
/// How many decisions are remembered, for members that ask late.
const VERDICT_LIMIT: usize = 256;

pub(super) struct Session<M> {
    council: Council,
    /// This rank's own call, while it waits.
    pub call: Option<(Record, M)>,
    timeout: Duration,
}

pub(super) struct Verdict {
    group: GroupId,
    number: u64,
    decision: Arc<Decision>,
}

impl Verdict {
    fn among(verdicts: &VecDeque<Self>, group: GroupId, number: u64) -> Option<&Self> {
        verdicts.iter().rfind(|verdict| (verdict.group, verdict.number) == (group, number))
    }
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Starts a motion on an open group, which the next tick carries on. Shrinking aborts the group, and
    /// may be tried again only after it has failed.
    pub(super) fn propose(&mut self, record: Record, vote: Option<bool>, timeout: Duration, memory: M) {
        let id = record.group;
        let group = self.groups.get_mut(&id).expect("calls are made on open groups");
        if let Some(fault) = &self.collapse {
            return self.finished.push(group.failure(record, memory, fault));
        }
        let number = if vote.is_some() { group.agreements } else { SHRINK };
        group.agreements += u64::from(vote.is_some());
        if let Some(session) = self.session(id, number) {
            session.council.vote(vote.unwrap_or(true), timeout);
            (session.call, session.timeout) = (Some((record, memory)), timeout);
        }
        self.sit(id, number);
        if vote.is_none() {
            self.fail(id, Arc::new(Fault::Aborted { peer: self.me }));
        }
    }

    pub(super) fn hear_word(&mut self, peer: usize, id: GroupId, number: u64, word: Word) {
        let is_question = matches!(word, Word::Hello { .. } | Word::Request(_));
        let group = self.groups.get(&id);
        let from = group.and_then(|group| group.queue.roster.rank_of(peer));
        let is_over =
            group.is_none_or(|group| number < group.agreements && !group.sessions.contains_key(&number));
        // A member that has gone on to shrink will never make the agreement, so it votes against.
        let objects = group.is_some_and(|group| {
            number != SHRINK
                && number >= group.agreements
                && group.sessions.get(&SHRINK).is_some_and(|s| s.call.is_some())
        });
        let is_busy = self.groups.values().any(|group| group.letters > 0 || !group.queue.jobs.is_empty());
        let is_due = matches!(word, Word::Hello { open_for: Duration::ZERO, .. });
        if is_over {
            let verdict = Verdict::among(&self.verdicts, id, number);
            let is_known =
                group.is_some() || self.retired.iter().any(|retired| retired.id == id && retired.was_open);
            let answer = verdict
                .map(|verdict| Word::Decided(Arc::clone(&verdict.decision)))
                .or(is_known.then_some(Word::Gone));
            if let Some(word) = answer.filter(|_| is_question) {
                self.wire.actions.push(Action::Send(peer, ControlMessage::Word { group: id, number, word }));
            } else if let (false, None, Word::Decided(decision)) = (is_known, verdict, word) {
                // This rank is yet to open the group. By then its members may have exited, and would
                // pass for dead.
                self.keep(Verdict { group: id, number, decision });
            }
        } else if let (Some(from), Some(session)) = (from, self.session(id, number)) {
            if let (true, Word::Hello { open_for, .. }) = (objects, &word) {
                session.council.vote(false, *open_for);
            }
            if is_busy {
                session.council.note_busy();
            }
            session.council.hear(from, word);
            if is_busy && is_due {
                self.hasten(id);
            }
            self.sit(id, number);
        }
    }

    pub(super) fn step_councils(&mut self) {
        for (id, number) in std::mem::take(&mut self.sitting) {
            if let Some(delay) = self.step_council(id, number) {
                self.alarm.ring_within(delay);
            }
        }
    }

    /// Returns how soon to be called again.
    fn step_council(&mut self, id: GroupId, number: u64) -> Option<Duration> {
        let group = self.groups.get_mut(&id)?;
        let (roster, session) = (Arc::clone(&group.queue.roster), group.sessions.get_mut(&number)?);
        let council = &mut session.council;
        let departures =
            self.wire.peers.iter().filter_map(|(&peer, state)| Some((peer, state.departure.as_ref()?)));
        let reported = group.fault.as_deref().and_then(|fault| match fault {
            Fault::Lost { peer, how: how @ DisconnectReason::Died } => Some((*peer, how)),
            _ => None,
        });
        // A member with a link would have passed a decision on. The others may have made one, and finished
        // the job, if this rank has been out of touch for long enough to be given up.
        let last_success = self.recorder.entries().rfind(|entry| entry.failure.is_none());
        let in_touch_ns = last_success.map_or(0, |entry| entry.record.made_ns);
        let may_be_given_up = Duration::from_nanos(self.now_ns - in_touch_ns) >= session.timeout;
        let mut vanished = BTreeSet::new();
        for (rank, how) in
            departures.chain(reported).filter_map(|(peer, how)| Some((roster.rank_of(peer)?, how)))
        {
            match how {
                DisconnectReason::Vanished if may_be_given_up => _ = vanished.insert(rank),
                _ if how.is_certain() => council.bury(rank),
                _ => council.excuse(rank),
            }
        }
        council.bury_unless_quorate(&vanished);
        // It has been waited for once already.
        if let Some(rank) = blamed(group.fault.as_deref(), &roster).filter(|_| !group.is_blame_lifted) {
            council.doubt(rank);
        }

        let again = council.step(self.alarm.now());
        for (rank, word) in council.outbox() {
            self.wire.dial(roster.peer(rank));
            self.wire
                .actions
                .push(Action::Send(roster.peer(rank), ControlMessage::Word { group: id, number, word }));
        }
        match again {
            Some(_) => self.sitting.push((id, number)),
            None => self.adjourn(id, number),
        }
        again
    }

    /// Ends this rank's call, if it has made one, with the decision or for want of one.
    fn adjourn(&mut self, id: GroupId, number: u64) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let Some(session) = group.sessions.get_mut(&number) else { return };
        let Some((record, memory)) = session.call.take() else { return };
        let (roster, timeout) = (Arc::clone(&group.queue.roster), session.timeout);
        let decision = session.council.decision().cloned();
        let silent = session.council.silent().into_iter().map(|rank| roster.peer(rank)).collect();
        if number != SHRINK {
            group.sessions.remove(&number);
        }
        if let (Some(decision), Some(rank)) = (&decision, blamed(group.fault.as_deref(), &roster)) {
            group.is_blame_lifted = !decision.missing.contains(&rank);
        }
        let outcome = match &decision {
            None => Err(Fault::NoQuorum { peer: self.me, silent }),
            Some(decision) if decision.missing.contains(&roster.rank) => {
                Err(Fault::LeftOut { peer: self.me })
            }
            Some(decision) => Ok(Arc::clone(decision)),
        };
        let fault = match outcome {
            Ok(decision) => {
                let missed =
                    decision.dead.first().or(decision.missing.first()).filter(|&&rank| rank < roster.size());
                let fault =
                    missed.map(|&rank| self.absence(roster.peer(rank), !decision.dead.is_empty(), timeout));
                self.finished.push(Finished {
                    record,
                    operation: memory,
                    result: Ok(Success::Decided(decision)),
                });
                fault.map(Arc::new)
            }
            Err(fault) => {
                self.finished.push(group.failure(record, memory, &Arc::new(fault)));
                Some(Arc::new(Fault::Aborted { peer: self.me }))
            }
        };
        if let Some(decision) = decision {
            self.remember(id, number, decision, &roster);
        }
        // No collective can succeed without the missing, so none should wait for them.
        fault.into_iter().for_each(|fault| self.fail(id, fault));
        self.retire_if_done(id);
    }

    fn remember(&mut self, group: GroupId, number: u64, decision: Arc<Decision>, roster: &Roster) {
        // One that is merely stopped must find the decision when it wakes, even if all others have exited.
        let missing = decision.missing.iter().filter(|&&rank| rank < roster.size() && rank != roster.rank);
        for peer in missing.map(|&rank| roster.peer(rank)).filter(|peer| self.wire.peers.contains_key(peer)) {
            let word = Word::Decided(Arc::clone(&decision));
            self.wire.actions.push(Action::Send(peer, ControlMessage::Word { group, number, word }));
        }
        self.keep(Verdict { group, number, decision });
    }

    /// Passes a closing group's last decision on, in case its leader was cut off while announcing it.
    pub(super) fn bequeath(&mut self, roster: &Roster) {
        let Some(verdict) = self.verdicts.iter().rfind(|verdict| verdict.group == roster.id) else { return };
        let Verdict { group, number, ref decision } = *verdict;
        for (&peer, state) in &self.wire.peers {
            if peer != self.me && state.departure.is_none() && roster.rank_of(peer).is_some() {
                let word = Word::Decided(Arc::clone(decision));
                self.wire.actions.push(Action::Send(peer, ControlMessage::Word { group, number, word }));
            }
        }
    }

    fn keep(&mut self, verdict: Verdict) {
        if self.verdicts.len() == VERDICT_LIMIT {
            self.verdicts.pop_front();
        }
        self.verdicts.push_back(verdict);
    }

    fn absence(&self, peer: usize, is_dead: bool, after: Duration) -> Fault {
        match self.wire.peers.get(&peer).and_then(|state| state.departure.clone()) {
            Some(how) => Fault::Lost { peer, how },
            None if is_dead => Fault::Lost { peer, how: DisconnectReason::Vanished },
            None => Fault::Timeout { holdup: StalledRank { peer, state: Stall::Missing }, after },
        }
    }

    fn session(&mut self, id: GroupId, number: u64) -> Option<&mut Session<M>> {
        let group = self
            .groups
            .get_mut(&id)
            .filter(|group| number == SHRINK || number < group.agreements + LOOKAHEAD)?;
        let roster = &group.queue.roster;
        let new = || {
            let mut council = Council::new(roster.rank, roster.size());
            if let Some(verdict) = Verdict::among(&self.verdicts, id, number) {
                council.hear(roster.rank, Word::Decided(Arc::clone(&verdict.decision)));
            }
            Session { council, call: None, timeout: Duration::ZERO }
        };
        Some(group.sessions.entry(number).or_insert_with(new))
    }

    fn sit(&mut self, id: GroupId, number: u64) {
        if !self.sitting.contains(&(id, number)) {
            self.sitting.push((id, number));
        }
    }
}

/// The member that a timeout has blamed.
fn blamed(fault: Option<&Fault>, roster: &Roster) -> Option<usize> {
    let Fault::Timeout { holdup, .. } = fault? else { return None };
    roster.rank_of(holdup.peer)
}

//! Watches the running collective of a group.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::testimony::Dispute;
use super::{GRACE, probe_pause, silence};
use crate::control::WaitChain;
use crate::engine::Engine;
use crate::engine::queue::precedes;
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank};
use crate::frame::GroupId;
use crate::link::Link;
use crate::operation::Operation;

/// What is known of why a group's calls are not moving.
#[derive(Default)]
pub(in crate::engine) struct Watch {
    pub(super) stall: Option<Box<Stalled>>,
    pub(super) dispute: Option<Box<Dispute>>,
    /// Members that have closed the group, before which call, and since when a letter has known that.
    pub(super) closed: FxHashMap<usize, (u32, Option<Duration>)>,
    /// What each peer that a letter waits for last answered.
    pub(super) mail_answers: FxHashMap<usize, WaitChain>,
    /// A silent rank that a letter waits for, directly or through others.
    pub(super) mail_blame: Option<WaitChain>,
}

#[derive(Default)]
pub(super) struct Stalled {
    pub since: Duration,
    probed_at: Duration,
    /// What each awaited peer last answered.
    pub answers: FxHashMap<usize, WaitChain>,
    /// The awaited peers that answer nothing.
    silent: Vec<usize>,
    pub blame: Option<WaitChain>,
    /// Peers that wait for this rank, and in which call. They hear of every change of blame.
    pub askers: FxHashMap<usize, u32>,
}

impl Watch {
    #[inline]
    pub fn note_progress(&mut self) {
        self.stall = None;
    }

    #[inline]
    pub fn is_disputed(&self) -> bool {
        self.dispute.is_some()
    }
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Returns what the group must fail with, if anything.
    pub(super) fn examine(&mut self, id: GroupId, gone: &[(usize, DisconnectReason)]) -> Option<Fault> {
        let (awaited, now) = (self.awaited(id), self.alarm.now());
        let group = self.groups.get_mut(&id)?;
        let (seq, timeout) = (group.queue.seq, group.queue.jobs.front()?.timeout);
        if let Some(dispute) = &mut group.watch.dispute {
            // Only the other side knows its source line, so it is waited for until it has gone or is silent.
            let is_final = gone.iter().any(|&(peer, _)| peer == dispute.opponent())
                || self.alarm.has_lasted(&mut dispute.since, silence(timeout));
            return is_final.then(|| dispute.fault());
        }
        if let Some((peer, how)) = gone.iter().find(|&&(peer, _)| group.queue.misses(&mut self.wire, peer)) {
            return Some(Fault::Lost { peer: *peer, how: how.clone() });
        }
        if let Some((&peer, _)) =
            group.watch.closed.iter().find(|(_, (next_seq, _))| !precedes(seq, *next_seq))
        {
            return Some(Fault::Lost { peer, how: DisconnectReason::Left });
        }

        let stall = group
            .watch
            .stall
            .get_or_insert_with(|| Box::new(Stalled { since: now, probed_at: now, ..Stalled::default() }));
        stall.answers.retain(|peer, _| awaited.contains(peer));
        // With no answer to go by, suspect sooner: a rank that waits for this one may have less time.
        let patience = if stall.answers.is_empty() { timeout.min(2 * GRACE) } else { timeout };
        stall.silent = awaited
            .iter()
            .copied()
            .filter(|peer| self.alarm.is_silent(&self.wire.peers[peer], patience))
            .collect();
        let has_expired = self.alarm.has_passed(stall.since, timeout);
        if self.alarm.has_passed(stall.probed_at, probe_pause(stall.probed_at - stall.since, timeout)) {
            stall.probed_at = now;
            self.alarm.ring_within(probe_pause(now - stall.since, timeout));
            awaited.iter().for_each(|&peer| self.probe(peer, id, seq));
        }
        let slow = awaited.first().map(|&peer| StalledRank { peer, state: Stall::Slow });
        let holdup = self.review_blame(id).map(|blame| blame.holdup).or(slow);
        holdup.filter(|_| has_expired).map(|holdup| Fault::Timeout { holdup, after: timeout })
    }

    /// Works out whom a stalled group blames, and passes a change on to the ranks that wait for it.
    pub(super) fn review_blame(&mut self, id: GroupId) -> Option<WaitChain> {
        let group = self.groups.get_mut(&id)?;
        let stall = group.watch.stall.as_mut()?;
        let own = group
            .queue
            .awaits_device
            .then_some(WaitChain { holdup: StalledRank { peer: self.me, state: Stall::Device }, hops: 0 });
        let silent = stall
            .silent
            .iter()
            .map(|&peer| WaitChain { holdup: StalledRank { peer, state: Stall::Silent }, hops: 0 });
        let heard =
            stall.answers.iter().filter(|(peer, _)| !stall.silent.contains(peer)).map(|(_, &blame)| blame);
        let theirs = silent.chain(heard).min_by_key(|blame| (blame.hops, blame.holdup.peer));
        // The vendor's library waits for a stopped member in just the same way as for a hung device.
        let stopped =
            theirs.filter(|blame| group.queue.is_delegated() && blame.holdup.state == Stall::Silent);
        let blame = stopped.or(own).or(theirs);
        let previous = std::mem::replace(&mut stall.blame, blame);
        if previous.map(|blame| blame.holdup) != blame.map(|blame| blame.holdup) {
            stall.askers.clone().into_iter().for_each(|(peer, seq)| self.answer(peer, id, seq));
        }
        blame
    }
}

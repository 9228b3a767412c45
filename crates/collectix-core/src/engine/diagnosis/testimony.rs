//! Asks and answers what a rank called, and compares the two.

use std::sync::Arc;
use std::time::Duration;

use crate::control::{ControlMessage, WaitChain};
use crate::engine::queue::precedes;
use crate::engine::{Action, Engine};
use crate::fault::{CallReport, Fault, Stall, StalledRank};
use crate::frame::{GroupId, Header};
use crate::link::Link;
use crate::operation::Operation;
use crate::signature::Signature;

/// A frame of another call has arrived. Its sender is being asked for its side of the story.
pub(super) struct Dispute {
    seq: u32,
    theirs: CallReport,
    ours: CallReport,
    pub since: Option<Duration>,
}

impl Dispute {
    pub fn opponent(&self) -> usize {
        self.theirs.peer
    }

    pub fn fault(&self) -> Fault {
        Fault::Mismatch { seq: Some(self.seq), calls: Box::new([self.theirs.clone(), self.ours.clone()]) }
    }
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Halts a group on a frame of another call than `ours`.
    #[cold]
    pub(in crate::engine) fn dispute(&mut self, id: GroupId, peer: usize, frame: &Header, ours: Signature) {
        let queue = &self.groups[&id].queue;
        let running = &queue.jobs[0];
        let (seq, theirs, ours) = if precedes(frame.seq, queue.seq) {
            (frame.seq, Some(frame.signature), self.testimony(id, frame.seq))
        } else {
            let theirs = (frame.seq == queue.seq).then_some(frame.signature);
            (queue.seq, theirs, Some(CallReport::of(self.me, ours, running.record.origin)))
        };
        let theirs = CallReport { peer, signature: theirs, origin: None };
        let ours = ours.unwrap_or(CallReport { peer: self.me, signature: None, origin: None });
        if let Some(group) = self.groups.get_mut(&id) {
            group.watch.dispute = Some(Box::new(Dispute { seq, theirs, ours, since: None }));
        }
        self.probe(peer, id, seq);
    }

    /// Answers a probe.
    pub(super) fn answer(&mut self, peer: usize, id: GroupId, seq: u32) {
        let call = self.testimony(id, seq);
        let absent = WaitChain { holdup: StalledRank { peer: self.me, state: Stall::Absent }, hops: 0 };
        let retired = self.retired.iter().rfind(|retired| retired.id == id);
        let group = self.groups.get_mut(&id);
        let fault = group
            .as_ref()
            .map_or(retired.and_then(|retired| retired.fault.clone()), |group| group.fault.clone());
        let notice = match (fault, group, retired) {
            (Some(fault), ..) => ControlMessage::Failed { group: id, fault },
            (None, None, Some(retired)) if call.is_none() => {
                ControlMessage::Closed { group: id, next_seq: retired.next_seq }
            }
            (None, None, _) => {
                ControlMessage::Status { group: id, seq, blame: call.is_none().then_some(absent), call }
            }
            (None, Some(group), _) => {
                let is_absent = group.queue.jobs.is_empty() && !precedes(seq, group.queue.next_seq());
                let stalled = group.watch.stall.as_mut().and_then(|stall| {
                    stall.askers.insert(peer, seq);
                    stall.blame
                });
                let passed_on = stalled
                    .or(group.watch.mail_blame.filter(|_| group.letters > 0))
                    .map(|blame| WaitChain { hops: blame.hops.saturating_add(1), ..blame });
                ControlMessage::Status {
                    group: id,
                    seq,
                    call,
                    blame: passed_on.or(is_absent.then_some(absent)),
                }
            }
        };
        if matches!(notice, ControlMessage::Status { blame: Some(blame), .. } if blame == absent)
            && !self.deaths.is_empty()
        {
            let dead = self.deaths.clone();
            self.wire.actions.push(Action::Send(peer, ControlMessage::Outlived { group: id, seq, dead }));
        }
        self.wire.actions.push(Action::Send(peer, notice));
    }

    /// Takes the answer to a probe.
    pub(super) fn hear(
        &mut self,
        peer: usize,
        id: GroupId,
        seq: u32,
        call: Option<CallReport>,
        blame: Option<WaitChain>,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Some(dispute) = &mut group.watch.dispute {
            if (dispute.opponent(), dispute.seq) == (peer, seq) {
                let CallReport { signature, origin, .. } = call.unwrap_or_else(|| dispute.theirs.clone());
                dispute.theirs =
                    CallReport { peer, signature: dispute.theirs.signature.or(signature), origin };
                let fault = dispute.fault();
                self.fail(id, Arc::new(fault));
            }
            return;
        }
        // The length of the chain is bounded, so that stale blame cannot circle for ever.
        let is_sound = |blame: &WaitChain| {
            blame.holdup.peer != self.me && (blame.hops as usize) < group.queue.roster.size()
        };
        match blame.filter(|blame| group.letters > 0 && is_sound(blame)) {
            Some(blame) => group.watch.mail_answers.insert(peer, blame),
            None => group.watch.mail_answers.remove(&peer),
        };
        let Some(running) = group.queue.jobs.front().filter(|_| group.queue.seq == seq) else { return };
        if let Some(theirs) = call.filter(|call| call.signature != Some(running.record.signature)) {
            let calls = [
                CallReport { peer, ..theirs },
                CallReport::of(self.me, running.record.signature, running.record.origin),
            ];
            self.fail(id, Arc::new(Fault::Mismatch { seq: Some(seq), calls: Box::new(calls) }));
        } else if let Some(stall) = &mut group.watch.stall {
            match blame.filter(|blame| blame.holdup.peer != self.me) {
                Some(blame) => stall.answers.insert(peer, blame),
                None => stall.answers.remove(&peer),
            };
            self.review_blame(id);
        }
    }

    /// This rank's call of a given number, if it has made it and still remembers.
    fn testimony(&self, id: GroupId, seq: u32) -> Option<CallReport> {
        let queue = self.groups.get(&id).map(|group| &group.queue);
        let queued = queue.and_then(|queue| queue.jobs.get(seq.wrapping_sub(queue.seq) as usize));
        let unreported = self.finished.iter().map(|finished| &finished.record);
        let mut ended = self.recorder.entries().map(|entry| &entry.record).chain(unreported);
        let record = queued
            .map(|job| &job.record)
            .or_else(|| ended.rfind(|record| (record.group, record.seq) == (id, Some(seq))))?;
        Some(CallReport::of(self.me, record.signature, record.origin))
    }
}

//! Answers probes with this rank's own call, and compares the peers' answers with it.

use std::time::Duration;

use super::{Detector, View, first_hand, watchdog};
use crate::collective::{ForeignFrame, precedes};
use crate::control::{ControlMessage, WaitChain};
use crate::fault::{CallReport, Fault, RefusedCall, Stall};
use crate::frame::{GroupId, Header};
use crate::group::OpenGroup;
use crate::operation::Operation;

/// A frame of another call has arrived, and its sender is being asked where it made that call.
pub struct PendingMismatch {
    seq: u32,
    pub theirs: CallReport,
    ours: CallReport,
    pub since: Option<Duration>,
}

impl PendingMismatch {
    pub fn fault(&self) -> Fault {
        Fault::Mismatch { seq: Some(self.seq), calls: Box::new([self.theirs.clone(), self.ours.clone()]) }
    }
}

/// A peer's [`ControlMessage::Status`].
pub struct Answer {
    pub peer: usize,
    pub group: GroupId,
    pub seq: u32,
    pub call: Option<CallReport>,
    pub blame: Option<WaitChain>,
}

impl Detector {
    /// Starts to explain a frame that has halted a group's running collective.
    pub fn handle_mismatch<L: ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        id: GroupId,
        frame: ForeignFrame,
    ) {
        let (ForeignFrame { peer, header, expected }, group) = (frame, &view.groups.open[&id]);
        let queue = &group.queue;
        let (seq, theirs, ours) = if precedes(header.seq, queue.seq()) {
            (header.seq, Some(header.signature), own_call(view, id, header.seq))
        } else {
            let theirs = (header.seq == queue.seq()).then_some(header.signature);
            (
                queue.seq(),
                theirs,
                own_call(view, id, queue.seq()).map(|ours| CallReport { signature: Some(expected), ..ours }),
            )
        };
        let ours = ours.unwrap_or(CallReport::unknown(view.me));
        // The peer may have gone before it can say more than its frame does.
        let refused = (header.flags & Header::SKIPS != 0)
            .then(|| RefusedCall { text: "one of its calls was refused".to_owned(), steps: 1 });
        let theirs = CallReport { peer, signature: theirs, origin: None, refused, is_strict: ours.is_strict };
        watchdog(&mut self.watchdogs, group).mismatch =
            Some(Box::new(PendingMismatch { seq, theirs, ours, since: None }));
        self.reach.probe(view, peer, id, seq);
    }

    pub(super) fn answer_probe<L: ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        peer: usize,
        id: GroupId,
        seq: u32,
    ) {
        let (group, retired) = (view.groups.open.get(&id), view.groups.retired.get(&id));
        if let Some(fault) =
            group.map_or(retired.and_then(|group| group.fault.clone()), |group| group.fault.clone())
        {
            return view.send(peer, ControlMessage::Failed { group: id, fault });
        }
        let (call, absent) = (own_call(view, id, seq), first_hand(view.me, Stall::Absent));
        let blame = match (group, retired) {
            (Some(group), _) => {
                let is_absent = group.queue.calls().is_empty() && !precedes(seq, group.queue.next_seq());
                self.blame_for(group, peer, seq).or(is_absent.then_some(absent))
            }
            (None, Some(retired)) if call.is_none() => {
                return view.send(peer, ControlMessage::Closed { group: id, next_seq: retired.next_seq });
            }
            (None, _) => call.is_none().then_some(absent),
        };
        if blame == Some(absent) && !self.deaths.is_empty() {
            view.send(peer, ControlMessage::Outlived { group: id, seq, dead: self.deaths.clone() });
        }
        view.send(peer, ControlMessage::Status { group: id, seq, call, blame });
    }

    /// Whom this rank waits for, as told to a peer that waits for this rank. The peer is told of changes too.
    fn blame_for<O: Operation>(&mut self, group: &OpenGroup<O>, peer: usize, seq: u32) -> Option<WaitChain> {
        let watchdog = watchdog(&mut self.watchdogs, group);
        let of_collective = watchdog.stall.as_mut().and_then(|stall| {
            stall.askers.insert(peer, seq);
            stall.blame
        });
        let blame = of_collective.or(watchdog.transfer_blame.filter(|_| group.transfers > 0))?;
        Some(WaitChain { hops: blame.hops.saturating_add(1), ..blame })
    }

    pub(super) fn handle_answer<L: ?Sized, O: Operation>(&mut self, view: &mut View<L, O>, answer: Answer) {
        let Answer { peer, group: id, seq, mut call, blame } = answer;
        let Some(group) = view.groups.open.get(&id) else { return };
        call.iter_mut().for_each(CallReport::truncate);
        let watchdog = watchdog(&mut self.watchdogs, group);
        if let Some(mismatch) = &mut watchdog.mismatch {
            if (mismatch.theirs.peer, mismatch.seq) == (peer, seq) {
                let known = mismatch.theirs.clone();
                let call = call.unwrap_or_else(|| known.clone());
                let (signature, refused) =
                    (known.signature.or(call.signature), call.refused.or(known.refused));
                mismatch.theirs = CallReport { peer, signature, refused, ..call };
                view.fail(id, mismatch.fault());
            }
            return;
        }
        // A chain longer than the group is stale blame, which must not circle for ever.
        let blame = blame.filter(|blame| {
            blame.stalled.peer != view.me && (blame.hops as usize) < group.queue.roster.size()
        });
        match blame.filter(|_| group.transfers > 0) {
            Some(blame) => watchdog.transfer_answers.insert(peer, blame),
            None => watchdog.transfer_answers.remove(&peer),
        };
        let Some(running) = group.queue.calls().front().filter(|_| group.queue.seq() == seq) else { return };
        let ours = CallReport::of(view.me, running.record.signature, running.record.origin);
        let ours = group.queue.annotate(seq, ours);
        if let Some(theirs) = call.filter(|theirs| theirs.contradicts(&ours)) {
            let calls = Box::new([CallReport { peer, ..theirs }, ours]);
            view.fail(id, Fault::Mismatch { seq: Some(seq), calls });
        } else if let Some(stall) = &mut watchdog.stall {
            match blame {
                Some(blame) => stall.answers.insert(peer, blame),
                None => stall.answers.remove(&peer),
            };
            self.update_blame(view, group);
        }
    }
}

/// This rank's call of a given number, if it has made that call and still remembers it, or has had it refused.
fn own_call<L: ?Sized, O: Operation>(view: &View<L, O>, id: GroupId, seq: u32) -> Option<CallReport> {
    let queue = view.groups.open.get(&id).map(|group| &group.queue);
    let record = match queue {
        Some(queue) if seq == queue.next_seq() => return queue.report_refusal(view.me),
        Some(queue) if !precedes(seq, queue.seq()) => {
            &queue.calls().get(seq.wrapping_sub(queue.seq()) as usize)?.record
        }
        _ => {
            let unreported = view.finished.iter().map(|finished| &finished.record);
            let mut ended = view.recorder.entries().map(|entry| &entry.record).chain(unreported);
            ended.rfind(|record| (record.group, record.seq) == (id, Some(seq)))?
        }
    };
    let report = CallReport::of(view.me, record.signature, record.origin);
    Some(queue.into_iter().fold(report, |report, queue| queue.annotate(seq, report)))
}

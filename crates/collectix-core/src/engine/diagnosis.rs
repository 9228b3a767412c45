//! Finds out why a call is not moving, and fails it with the right rank's name.
//!
//! A stalled rank probes the peers that it waits for. Each answers with its own call of that number,
//! which exposes a mismatch even when nobody sends, and with whom it waits for in turn. Blame thus
//! travels up the chain of waits, and at the deadline every rank already knows the end of it.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::lifecycle::has_ended;
use super::memory::Memory;
use super::queue::precedes;
use super::wire::{MAIL, Peer};
use super::{Action, Engine};
use crate::fault::{Departure, Fault, Holdup, Stall, Testimony};
use crate::frame::{GroupId, Header};
use crate::link::Link;
use crate::notice::{Blame, Notice};
use crate::signature::Signature;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// A heartbeat that takes this long counts as silence, unless the timeout calls for less.
const SILENCE: Duration = Duration::from_secs(5);
/// How long an error is held back while a better account of it may be on its way.
const GRACE: Duration = Duration::from_millis(300);
/// The same for a peer that had a link, and so would have passed on a fault that it knew of.
const SHORT_GRACE: Duration = Duration::from_millis(20);

/// What is known of why a group's running call is not moving.
#[derive(Default)]
pub(super) struct Watch {
    stall: Option<Box<Stalled>>,
    dispute: Option<Box<Dispute>>,
    /// Members that have closed the group, after how many calls, and when a tick first saw that.
    closed: Vec<(usize, u32, Option<Duration>)>,
}

struct Stalled {
    since: Duration,
    next_probe: Duration,
    /// What each awaited peer last answered.
    answers: FxHashMap<usize, Blame>,
    /// Peers that are known to be silent.
    silent: Vec<usize>,
    blame: Option<Blame>,
    /// Peers that wait for this rank, and in which call. They hear of every change of blame.
    askers: FxHashMap<usize, u32>,
}

/// A frame of another call has arrived. Its sender is being asked for its side of the story.
struct Dispute {
    seq: u32,
    theirs: Testimony,
    ours: Testimony,
    since: Option<Duration>,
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

impl Dispute {
    fn fault(&self) -> Fault {
        Fault::Mismatch { seq: Some(self.seq), calls: Box::new([self.theirs.clone(), self.ours.clone()]) }
    }
}

impl<L: Link + ?Sized, M: Memory> Engine<L, M> {
    /// Checks deadlines and lost peers, and probes. It judges by the last pass, so call it right
    /// after one, with the time set. Returns how soon it should be called again.
    pub fn tick(&mut self) -> Duration {
        let now = self.now;
        let mut next = PROBE_INTERVAL;
        for peer in self.wire.peers.values_mut().filter(|peer| peer.departure.is_some()) {
            if now - *peer.departed_at.get_or_insert(now) < GRACE {
                next = SHORT_GRACE;
            }
        }
        for id in self.active.clone() {
            let timeout = self.groups[&id].queue.jobs[0].options.timeout;
            next = next.min(probe_interval(timeout));
            if let Some(fault) = self.examine(id, timeout, now) {
                self.fail(id, Arc::new(fault));
            }
        }
        next = next.min(self.examine_mail(now));
        self.wire.sweep(|id| id != MAIL && has_ended(&self.groups, &self.retired, id));
        let next = self.step_councils().map_or(next / 2, |soon| soon.min(next / 2));
        self.review_untold();
        next
    }

    /// Takes a notice from a peer.
    pub fn notice(&mut self, peer: usize, notice: Notice) {
        self.wire.peer(peer).probed_at = None;
        match notice {
            Notice::Heartbeat => {}
            Notice::Probe { group, seq } => self.answer(peer, group, seq),
            Notice::Status { group, seq, call, blame } => self.hear(peer, group, seq, call, blame),
            Notice::Closed { group, calls } => {
                if let Some(group) = self.groups.get_mut(&group)
                    && group.watch.closed.iter().all(|&(closed, ..)| closed != peer)
                {
                    group.watch.closed.push((peer, calls, None));
                }
            }
            Notice::Failed { group, fault } => self.hear_of_failure(group, fault),
            Notice::Word { group, number, word } => self.hear_word(peer, group, number, word),
        }
    }

    /// Halts a group on a frame of another call than `ours`.
    #[cold]
    pub(super) fn dispute(&mut self, id: GroupId, peer: usize, frame: &Header, ours: Signature) {
        let running = &self.groups[&id].queue.jobs[0];
        let (seq, theirs, ours) = if precedes(frame.seq, running.seq) {
            (frame.seq, Some(frame.signature), self.testimony(id, frame.seq))
        } else {
            let theirs = (frame.seq == running.seq).then_some(frame.signature);
            (running.seq, theirs, Some(Testimony::of(self.me, ours, running.record.origin)))
        };
        let theirs = Testimony { peer, signature: theirs, origin: None };
        let ours = ours.unwrap_or(Testimony { peer: self.me, signature: None, origin: None });
        if let Some(group) = self.groups.get_mut(&id) {
            group.watch.dispute = Some(Box::new(Dispute { seq, theirs, ours, since: None }));
        }
        self.wire.actions.push(Action::Tell(peer, Notice::Probe { group: id, seq }));
    }

    fn examine(&mut self, id: GroupId, timeout: Duration, now: Duration) -> Option<Fault> {
        let group = self.groups.get_mut(&id)?;
        if let Some(dispute) = &mut group.watch.dispute {
            return (now - *dispute.since.get_or_insert(now) >= GRACE).then(|| dispute.fault());
        }
        let seq = group.queue.jobs[0].seq;
        if let Some(&(peer, ..)) = group.watch.closed.iter().find(|&&(_, calls, _)| !precedes(seq, calls)) {
            return Some(Fault::Lost { peer, how: Departure::Left });
        }
        let awaited = self.awaited(id);
        let gone = self.gone(now);
        let group = self.groups.get_mut(&id)?;
        if let Some((peer, how)) =
            gone.into_iter().find(|&(peer, _)| group.queue.misses(&mut self.wire, peer))
        {
            return Some(Fault::Lost { peer, how });
        }

        let interval = probe_interval(timeout);
        let stall = group.watch.stall.get_or_insert_with(|| {
            let (answers, silent, askers) = Default::default();
            Box::new(Stalled {
                since: now,
                next_probe: now + interval / 2,
                answers,
                silent,
                blame: None,
                askers,
            })
        });
        if now >= stall.next_probe {
            stall.next_probe = now + interval;
            for &peer in &awaited {
                self.wire.peer(peer).probed_at.get_or_insert(now);
                self.wire.actions.push(Action::Tell(peer, Notice::Probe { group: id, seq }));
            }
        }
        stall.answers.retain(|peer, _| awaited.contains(peer));
        stall.silent =
            awaited.iter().copied().filter(|peer| is_silent(&self.wire.peers[peer], timeout, now)).collect();
        let expired = now - stall.since >= timeout;
        let blame = self.review_blame(id);
        let holdup = blame
            .map(|blame| blame.holdup)
            .or_else(|| Some(Holdup { peer: *awaited.first()?, state: Stall::Slow }));
        holdup.filter(|_| expired).map(|holdup| Fault::Timeout { holdup, after: timeout })
    }

    /// Returns the shortest probe interval that a letter calls for.
    fn examine_mail(&mut self, now: Duration) -> Duration {
        if self.mail.is_idle() {
            return PROBE_INTERVAL;
        }
        let mut gone = self.gone(now);
        gone.retain(|&(peer, _)| self.wire.port(MAIL, peer).is_exhausted());
        let (mut faults, mut probes, mut interval) = (Vec::new(), Vec::new(), PROBE_INTERVAL);
        for pending in self.mail.pending() {
            let (id, from, timeout) =
                (pending.letter.record.group, pending.letter.peer(), pending.letter.timeout);
            let Some(group) = self.groups.get_mut(&id) else { continue };
            interval = interval.min(probe_interval(timeout));
            let stalled = now - *pending.stalled_since.get_or_insert(now);
            let is_needed = |&&(peer, ref how): &&(usize, Departure)| match from {
                Some(from) => from == peer,
                None => *how != Departure::Left && group.queue.roster.rank_of(peer).is_some(),
            };
            // An acceptance may still be in the link when its sender's close is heard of.
            let mut closed =
                group.watch.closed.iter_mut().filter(|(peer, ..)| !pending.matched && Some(*peer) == from);
            let closed = closed
                .find_map(|(peer, _, since)| (now - *since.get_or_insert(now) >= GRACE).then_some(*peer));
            let fault = if let Some((peer, how)) = gone.iter().find(is_needed) {
                Some(Fault::Lost { peer: *peer, how: how.clone() })
            } else if let Some(peer) = closed {
                Some(Fault::Lost { peer, how: Departure::Left })
            } else if stalled >= timeout {
                Some(from.map_or(Fault::NoSender { peer: self.me, after: timeout }, |peer| {
                    let state = match self.wire.peers.get(&peer) {
                        Some(peer) if is_silent(peer, timeout, now) => Stall::Silent,
                        _ if pending.matched => Stall::Slow,
                        _ => Stall::Absent,
                    };
                    Fault::Timeout { holdup: Holdup { peer, state }, after: timeout }
                }))
            } else {
                None
            };
            faults.extend(fault.map(|fault| (id, fault)));
            let is_due = now >= self.next_mail_probe && stalled >= probe_interval(timeout) / 2;
            probes.extend(
                from.filter(|&peer| is_due && peer != self.me).map(|peer| (peer, id, group.queue.next_seq)),
            );
        }
        probes.sort_unstable();
        probes.dedup();
        for (peer, group, seq) in probes {
            self.next_mail_probe = now + interval;
            self.wire.peer(peer).probed_at.get_or_insert(now);
            self.wire.actions.push(Action::Tell(peer, Notice::Probe { group, seq }));
        }
        faults.into_iter().for_each(|(id, fault)| self.fail(id, Arc::new(fault)));
        interval
    }

    /// The peers that a group was blocked on in the last pass.
    pub(super) fn awaited(&self, id: GroupId) -> Vec<usize> {
        let mut peers: Vec<usize> =
            self.waits().iter().filter(|wait| wait.channel == id).map(|wait| wait.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// The peers that are gone, likeliest culprit first.
    fn gone(&self, now: Duration) -> Vec<(usize, Departure)> {
        let departures = self
            .wire
            .peers
            .iter()
            .filter_map(|(&peer, state)| Some((state.departed_at?, peer, state.departure.as_ref()?)));
        let mut gone: Vec<_> = departures.filter(|&(at, _, how)| now - at >= grace(how)).collect();
        gone.sort_unstable_by_key(|&(at, peer, how)| (*how == Departure::Left, at, peer));
        gone.into_iter().map(|(_, peer, how)| (peer, how.clone())).collect()
    }

    /// Works out whom a stalled group blames, and passes a change on to the ranks that wait for it.
    fn review_blame(&mut self, id: GroupId) -> Option<Blame> {
        let stall = self.groups.get_mut(&id)?.watch.stall.as_mut()?;
        let silent =
            stall.silent.iter().map(|&peer| Blame { holdup: Holdup { peer, state: Stall::Silent }, hops: 0 });
        let heard =
            stall.answers.iter().filter(|(peer, _)| !stall.silent.contains(peer)).map(|(_, &blame)| blame);
        let blame = silent.chain(heard).min_by_key(|blame| (blame.hops, blame.holdup.peer));
        let previous = std::mem::replace(&mut stall.blame, blame);
        if previous.map(|blame| blame.holdup) != blame.map(|blame| blame.holdup) {
            stall.askers.clone().into_iter().for_each(|(peer, seq)| self.answer(peer, id, seq));
        }
        blame
    }

    fn answer(&mut self, peer: usize, id: GroupId, seq: u32) {
        let call = self.testimony(id, seq);
        let absent = Blame { holdup: Holdup { peer: self.me, state: Stall::Absent }, hops: 0 };
        let retired = self.retired.iter().rfind(|retired| retired.id == id);
        let group = self.groups.get_mut(&id);
        let fault = group
            .as_ref()
            .map_or(retired.and_then(|retired| retired.fault.clone()), |group| group.fault.clone());
        let notice = match (fault, group, retired) {
            (Some(fault), ..) => Notice::Failed { group: id, fault },
            (None, None, Some(retired)) if call.is_none() => {
                Notice::Closed { group: id, calls: retired.next_seq }
            }
            (None, None, _) => {
                Notice::Status { group: id, seq, blame: call.is_none().then_some(absent), call }
            }
            (None, Some(group), _) => {
                let is_absent = group.queue.jobs.is_empty() && !precedes(seq, group.queue.next_seq);
                let passed_on = group.watch.stall.as_mut().and_then(|stall| {
                    stall.askers.insert(peer, seq);
                    stall.blame.map(|blame| Blame { hops: blame.hops.saturating_add(1), ..blame })
                });
                Notice::Status {
                    group: id,
                    seq,
                    call,
                    blame: if is_absent { Some(absent) } else { passed_on },
                }
            }
        };
        self.wire.actions.push(Action::Tell(peer, notice));
    }

    fn hear(&mut self, peer: usize, id: GroupId, seq: u32, call: Option<Testimony>, blame: Option<Blame>) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Some(dispute) = &mut group.watch.dispute {
            if (dispute.theirs.peer, dispute.seq) == (peer, seq) {
                let Testimony { signature, origin, .. } = call.unwrap_or_else(|| dispute.theirs.clone());
                dispute.theirs =
                    Testimony { peer, signature: dispute.theirs.signature.or(signature), origin };
                let fault = dispute.fault();
                self.fail(id, Arc::new(fault));
            }
            return;
        }
        let Some(running) = group.queue.jobs.front().filter(|job| job.seq == seq) else { return };
        if let Some(theirs) = call.filter(|call| call.signature != Some(running.record.signature)) {
            let calls = [
                Testimony { peer, ..theirs },
                Testimony::of(self.me, running.record.signature, running.record.origin),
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
    fn testimony(&self, id: GroupId, seq: u32) -> Option<Testimony> {
        let jobs = self.groups.get(&id).map(|group| &group.queue.jobs);
        let queued = jobs.and_then(|jobs| jobs.get(seq.wrapping_sub(jobs.front()?.seq) as usize));
        let unreported = self.finished.iter().map(|finished| &finished.record);
        let ended = || {
            self.recorder
                .records()
                .chain(unreported)
                .rfind(|record| (record.group, record.seq) == (id, Some(seq)))
        };
        let record = queued.map(|job| &job.record).or_else(ended)?;
        Some(Testimony::of(self.me, record.signature, record.origin))
    }
}

/// A peer may have exited on another's fault, so news of that gets time to come by another way.
fn grace(how: &Departure) -> Duration {
    if matches!(how, Departure::Unreachable(_) | Departure::Vanished) { GRACE } else { SHORT_GRACE }
}

fn probe_interval(timeout: Duration) -> Duration {
    (timeout / 8).clamp(Duration::from_millis(2), PROBE_INTERVAL)
}

fn is_silent<L: ?Sized>(peer: &Peer<L>, timeout: Duration, now: Duration) -> bool {
    peer.probed_at.is_some_and(|at| now - at >= SILENCE.min(timeout / 2))
}

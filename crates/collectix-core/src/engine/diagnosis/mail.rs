//! Watches the pending sends and receives.

use std::time::Duration;

use super::{GRACE, SHORT_GRACE, probe_pause};
use crate::control::WaitChain;
use crate::engine::Engine;
use crate::engine::wire::MAIL;
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank};
use crate::link::Link;
use crate::operation::Operation;
use crate::signature::Method;

/// When the letters were last looked through, and their peers last probed.
#[derive(Default)]
pub(in crate::engine) struct MailWatch {
    examined_at: Duration,
    probed_at: Duration,
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    pub(super) fn examine_mail(&mut self, mut gone: Vec<(usize, DisconnectReason)>) {
        // Ticks come with every event, and there may be thousands of letters.
        if self.mail.is_idle() || !self.alarm.has_passed(self.mail_watch.examined_at, SHORT_GRACE / 2) {
            return;
        }
        let (now, alarm) = (self.alarm.now(), &mut self.alarm);
        self.mail_watch.examined_at = now;
        gone.retain(|&(peer, _)| self.wire.port(MAIL, peer).is_exhausted());
        let (mut faults, mut probes) = (Vec::new(), Vec::new());
        self.groups.values_mut().for_each(|group| group.watch.mail_blame = None);
        self.mail.excuse_queued();
        for pending in self.mail.pending() {
            let (id, other_end, timeout) =
                (pending.letter.record.group, pending.letter.peer(), pending.letter.timeout);
            let Some(group) = self.groups.get_mut(&id) else { continue };
            if let Some(message) = pending.device_error.take() {
                faults.push((id, Fault::Device { peer: self.me, message }));
            }
            let since = *pending.stalled_since.get_or_insert(now);
            let has_expired = alarm.has_passed(since, timeout);
            let pause = probe_pause(self.mail_watch.probed_at.saturating_sub(since), timeout);
            let Some(peer) = other_end else {
                // A member that is said to be dead may have no link here. Dialling it will tell.
                for &dead in self.deaths.iter().filter(|&&dead| group.queue.roster.rank_of(dead).is_some()) {
                    self.wire.dial(dead);
                }
                // Any other member could still send, so one that has left in good order is not missed.
                let is_missed = |(peer, how): &&(usize, DisconnectReason)| {
                    *how != DisconnectReason::Left && group.queue.roster.rank_of(*peer).is_some()
                };
                let lost = gone
                    .iter()
                    .find(is_missed)
                    .map(|(peer, how)| Fault::Lost { peer: *peer, how: how.clone() });
                let roster = &group.queue.roster;
                let mut members: Vec<usize> = self.wire.peers.keys().copied().collect();
                members.retain(|&peer| peer != self.me && roster.rank_of(peer).is_some());
                members.sort_unstable();
                let first = members.first().copied().filter(|_| members.len() == roster.size() - 1);
                members.retain(|peer| {
                    let closed = group.watch.closed.get_mut(peer);
                    !(closed.is_some_and(|(_, since)| alarm.has_lasted(since, GRACE))
                        || gone.iter().any(|(gone, _)| gone == peer))
                });
                // A receive may still be matched by its own rank.
                let is_wait = pending.letter.record.signature.method() == Some(Method::WaitUntil);
                let deserted = first.filter(|_| is_wait && members.is_empty());
                let silent = members.iter().find(|&peer| alarm.is_silent(&self.wire.peers[peer], timeout));
                let expired = has_expired.then_some(match silent {
                    Some(&peer) => {
                        Fault::Timeout { holdup: StalledRank { peer, state: Stall::Silent }, after: timeout }
                    }
                    None => Fault::NoSender { peer: self.me, after: timeout },
                });
                let fault = lost
                    .or(deserted.map(|peer| Fault::Lost { peer, how: DisconnectReason::Left }))
                    .or(expired);
                faults.extend(fault.map(|fault| (id, fault)));
                if alarm.has_passed(since.max(self.mail_watch.probed_at), pause) {
                    alarm.ring_within(probe_pause(now - since, timeout));
                    probes.extend(members.into_iter().map(|peer| (peer, id, group.queue.next_seq())));
                }
                continue;
            };

            let heard = group.watch.mail_answers.get(&peer).copied().filter(|blame| blame.hops > 0);
            let is_quiet = self
                .wire
                .peers
                .get(&peer)
                .is_some_and(|state| alarm.is_silent(state, timeout.min(2 * GRACE)));
            let suspect = if is_quiet {
                Some(WaitChain { holdup: StalledRank { peer, state: Stall::Silent }, hops: 0 })
            } else {
                heard
            };
            // A letter may wait in the background and hold nothing up, so only silence is passed on.
            let silent = suspect.filter(|blame| blame.holdup.state == Stall::Silent);
            group.watch.mail_blame =
                group.watch.mail_blame.into_iter().chain(silent).min_by_key(|blame| blame.hops);

            // An acceptance may still be in the link when its sender's close is heard of.
            let closed = group.watch.closed.get_mut(&peer).filter(|_| !pending.matched);
            let has_left = closed.is_some_and(|(_, since)| alarm.has_lasted(since, GRACE));
            let departure = gone.iter().find(|(gone, _)| *gone == peer).map(|(_, how)| how.clone());
            if let Some(how) = departure
                .or(has_left.then_some(DisconnectReason::Left))
                .filter(|_| !pending.is_only_landing())
            {
                faults.push((id, Fault::Lost { peer, how }));
            } else if has_expired && pending.awaits_device {
                faults.push((
                    id,
                    Fault::Timeout {
                        holdup: StalledRank { peer: self.me, state: Stall::Device },
                        after: timeout,
                    },
                ));
            } else if has_expired {
                let state = match self.wire.peers.get(&peer) {
                    Some(state) if alarm.is_silent(state, timeout) => Stall::Silent,
                    _ if pending.matched => Stall::Slow,
                    _ => Stall::Absent,
                };
                let holdup = heard
                    .filter(|_| state != Stall::Silent)
                    .map_or(StalledRank { peer, state }, |blame| blame.holdup);
                faults.push((id, Fault::Timeout { holdup, after: timeout }));
            } else if peer != self.me && alarm.has_passed(since.max(self.mail_watch.probed_at), pause) {
                alarm.ring_within(probe_pause(now - since, timeout));
                probes.push((peer, id, group.queue.next_seq()));
            }
        }
        probes.sort_unstable();
        probes.dedup();
        for (peer, group, seq) in probes {
            self.mail_watch.probed_at = now;
            self.probe(peer, group, seq);
        }
        faults.into_iter().for_each(|(id, fault)| self.fail(id, fault.into()));
    }
}

//! Watches the pending sends, receives and one-sided calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::reach::Expiry;
use super::{
    Detector, GRACE, LostPeer, SHORT_GRACE, Timers, Verdict, View, first_hand, probe_pause, watchdog,
};
use crate::dispatch::TransferStatus;
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank};
use crate::group::OpenGroup;
use crate::link::Link;
use crate::operation::Operation;
use crate::transfer::{is_standing, is_watch};

/// The members that could end a wait for any rank. This is worked out once for each group and tick.
struct Senders {
    /// The other members that this rank knows of, and that have neither gone nor closed the group.
    remaining: Vec<usize>,
    /// The lowest other member, if every other member has gone or closed the group.
    all_left: Option<usize>,
    /// The lowest member that this rank has yet to deal with.
    stranger: Option<usize>,
    /// A member has gone, and not in good order.
    fault: Option<Fault>,
}

impl Detector {
    /// Whether this tick is to look at the transfers. Ticks come with every event, and there may be thousands of
    /// transfers, so most ticks do not. The more there are, the rarer the look, which keeps its share of the time small.
    pub fn are_transfers_due(&mut self, timers: &mut Timers, transfers: usize) -> bool {
        let pause = Duration::from_micros(10 * transfers as u64).clamp(SHORT_GRACE / 2, GRACE);
        let is_due = timers.has_passed(self.transfers_checked_at, pause);
        if is_due {
            self.transfers_checked_at = timers.now();
        }
        is_due
    }

    /// Probes the peers that transfers wait for, and fails those that cannot end, or their groups. Nothing more will
    /// come from the `lost` peers.
    pub fn check_transfers<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        transfers: &[TransferStatus],
        lost: &[LostPeer],
    ) {
        self.watchdogs.values_mut().for_each(|watchdog| watchdog.transfer_blame = None);
        let lost_by_peer: FxHashMap<usize, &LostPeer> = lost.iter().map(|lost| (lost.peer, lost)).collect();
        let (mut senders, mut faults, mut due) = (FxHashMap::default(), Vec::new(), BTreeSet::new());
        for transfer in transfers {
            let Some(group) = view.groups.open.get(&transfer.record.group) else { continue };
            let lost_peer = transfer.peer.and_then(|peer| lost_by_peer.get(&peer).copied());
            // Nothing waits for an abandoned receive, so there is nothing to find out.
            let is_ignored = transfer.is_abandoned && !transfer.is_matched;
            let fault = match transfer.peer {
                _ if is_ignored => lost_peer.map(LostPeer::fault),
                Some(peer) => self.check_with_peer(view, transfer, peer, lost_peer),
                None => {
                    let senders = senders
                        .entry(transfer.record.group)
                        .or_insert_with(|| self.senders(view, group, lost));
                    self.check_with_any(view, group, transfer, senders)
                }
            };
            if fault.is_none() && !is_ignored && self.is_probe_due(view.timers, transfer) {
                due.insert((transfer.record.group, transfer.peer));
            }
            faults.extend(fault.map(|fault| (transfer, fault)));
        }

        let mut probes = BTreeSet::new();
        for &(group, peer) in &due {
            let (peers, seq) =
                (senders.get(&group).filter(|_| peer.is_none()), view.groups.open[&group].queue.next_seq());
            let peers = peers.map_or(peer.as_slice(), |senders| &senders.remaining);
            probes.extend(peers.iter().filter(|&&peer| peer != view.me).map(|&peer| (peer, group, seq)));
        }
        let is_suspect = |&(peer, ..): &(usize, _, _)| self.reach.is_silent(view.timers, peer, 2 * GRACE);
        if let Some((suspect, ..)) = probes.iter().copied().find(is_suspect)
            && let Some(timeout) = transfers.iter().map(|transfer| transfer.timeout).min()
        {
            // Dialling members only to have witnesses would give a receive from any rank links that it has no use for.
            self.reach.ping_witnesses(view, suspect, timeout, std::iter::empty());
        }
        probes.into_iter().for_each(|(peer, group, seq)| self.reach.probe(view, peer, group, seq));
        self.transfers_probed_at.extend(due.into_iter().map(|key| (key, view.timers.now())));
        self.forget_ended(transfers);
        give_verdicts(view, faults);
    }

    fn is_probe_due(&self, timers: &mut Timers, transfer: &TransferStatus) -> bool {
        let TransferStatus { stalled_since: since, timeout, is_patient, .. } = *transfer;
        let probed_at = self.transfers_probed_at.get(&(transfer.record.group, transfer.peer));
        let probed_at = probed_at.map_or(since, |&at| at.max(since));
        let is_due = timers.has_passed(probed_at, probe_pause(probed_at - since, timeout, is_patient));
        if is_due {
            timers.tick_within(probe_pause(timers.now() - since, timeout, is_patient));
        }
        is_due
    }

    /// Drops what is kept for transfers that are no longer pending.
    fn forget_ended(&mut self, transfers: &[TransferStatus]) {
        if !self.transfers_probed_at.is_empty() {
            let pending =
                FxHashSet::from_iter(transfers.iter().map(|transfer| (transfer.record.group, transfer.peer)));
            self.transfers_probed_at.retain(|key, _| pending.contains(key));
        }
        if !self.reported_transfers.is_empty() {
            let pending = FxHashSet::from_iter(transfers.iter().map(|transfer| transfer.serial));
            self.reported_transfers.retain(|serial| pending.contains(serial));
        }
    }

    /// Whether a transfer's long wait is to be reported now. That is so only once.
    fn must_report<L: ?Sized, O>(&mut self, view: &mut View<L, O>, transfer: &TransferStatus) -> bool {
        !(transfer.is_deferred || transfer.is_abandoned || is_standing(&transfer.record))
            && view.has_waited_long(transfer.stalled_since)
            && self.reported_transfers.insert(transfer.serial)
    }

    /// Checks a transfer whose other end is known.
    fn check_with_peer<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        transfer: &TransferStatus,
        peer: usize,
        lost: Option<&LostPeer>,
    ) -> Option<Fault> {
        let group = view.groups.open.get(&transfer.record.group)?;
        let watchdog = watchdog(&mut self.watchdogs, group);
        let (timers, timeout) = (&mut *view.timers, transfer.timeout);
        let has_expired = has_expired(timers, transfer)
            || transfer.is_patient && self.reach.is_silent_for_good(timers, peer, timeout);
        let heard = watchdog.transfer_answers.get(&peer).copied().filter(|blame| blame.hops > 0);
        let is_suspect = self.reach.is_silent(timers, peer, timeout.min(2 * GRACE));
        // A transfer may wait in the background and hold nothing up, so only silence and this rank's own device
        // are passed on to other ranks.
        let silent = match is_suspect {
            true => Some(first_hand(peer, Stall::Silent)),
            false if transfer.awaits_device => Some(first_hand(view.me, Stall::Device)),
            false => heard.filter(|blame| blame.stalled.state.is_silence()),
        };
        let silent = silent.filter(|_| !transfer.is_isolated && !transfer.is_abandoned);
        watchdog.transfer_blame =
            watchdog.transfer_blame.into_iter().chain(silent).min_by_key(|blame| blame.hops);

        // The news that a peer has closed the group may overtake its acceptance, which is still in the link.
        let closed = watchdog.closed.get_mut(&peer).filter(|_| !transfer.is_matched);
        let has_left = closed.is_some_and(|closed| timers.has_lasted(&mut closed.noticed_at, GRACE));
        let left = has_left.then_some(Fault::Lost { peer, how: DisconnectReason::Left });
        if let Some(fault) = lost.map(LostPeer::fault).or(left).filter(|_| transfer.needs_peer) {
            return Some(fault);
        }
        let is_hopeless = self.reach.has_lasting_shortage(group, view.now_ns, timeout)
            && self.reach.is_silent(timers, peer, timeout);
        let stalled = if transfer.awaits_device {
            StalledRank { peer: view.me, state: Stall::Device }
        } else if self.reach.is_silent(timers, peer, timeout) {
            StalledRank { peer, state: Stall::Silent }
        } else {
            let state = if transfer.is_matched { Stall::Slow } else { Stall::Absent };
            heard.map_or(StalledRank { peer, state }, |blame| blame.stalled)
        };
        if self.must_report(view, transfer) {
            view.report_long_wait(&transfer.record, transfer.is_patient, stalled);
        }
        let expiry = Expiry { record: &transfer.record, stalled, after: timeout };
        (has_expired || is_hopeless).then(|| self.reach.explain(view, group, expiry))
    }

    /// Checks a receive from any rank, a wait for a signal, or a watch.
    fn check_with_any<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        group: &OpenGroup<O>,
        transfer: &TransferStatus,
        senders: &Senders,
    ) -> Option<Fault> {
        let (record, after) = (&transfer.record, transfer.timeout);
        if let Some(fault) = senders.fault.as_ref().filter(|_| !transfer.is_isolated) {
            return Some(fault.clone());
        }
        // A receive may still be matched by its own rank, so one with a deadline waits even when all have left.
        if (transfer.is_signal_wait || transfer.is_patient) && !is_watch(record) {
            if let Some(peer) = senders.all_left {
                let left = Fault::Lost { peer, how: DisconnectReason::Left };
                return Some(if is_standing(record) { Fault::Cancelled } else { left });
            }
            // Only a link shows whether a member is still there, and one that is there is reason enough to wait.
            senders
                .stranger
                .filter(|_| senders.remaining.is_empty())
                .into_iter()
                .for_each(|peer| view.dial(peer));
        }
        let has_expired = has_expired(view.timers, transfer);
        let is_silent = |&&peer: &&usize| match transfer.is_patient {
            true => self.reach.is_silent_for_good(view.timers, peer, after),
            false => self.reach.is_silent(view.timers, peer, after),
        };
        let silent = (has_expired || transfer.is_patient) && !transfer.is_isolated;
        let silent = silent.then(|| senders.remaining.iter().find(is_silent)).flatten();
        if self.must_report(view, transfer) {
            view.report_long_wait(record, transfer.is_patient, "it waits for any rank, and none has sent");
        }
        match silent {
            Some(&peer) => {
                let stalled = StalledRank { peer, state: Stall::Silent };
                Some(self.reach.explain(view, group, Expiry { record, stalled, after }))
            }
            None => has_expired.then(|| Fault::NoSender {
                peer: view.me,
                after,
                expired: record.describe(view.me),
            }),
        }
    }

    fn senders<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        group: &OpenGroup<O>,
        lost: &[LostPeer],
    ) -> Senders {
        // A member that is said to be dead may have no link here. Dialling it will tell.
        self.deaths.iter().filter(|&&dead| group.has_member(dead)).for_each(|&dead| view.dial(dead));
        // Any other member could still send, so one that has left in good order is not missed. Nor is one that was gone
        // before it was dialled, unless a rank that had a link to it says that it died.
        let is_missed = |lost: &&LostPeer| match lost.how {
            DisconnectReason::Left => false,
            DisconnectReason::Vanished => self.deaths.contains(&lost.peer),
            _ => true,
        };
        let missed = lost.iter().filter(is_missed).find(|lost| group.has_member(lost.peer));

        let known = view.mux.peers().map(|(peer, _)| peer);
        let mut remaining: BTreeSet<usize> =
            known.filter(|&peer| peer != view.me && group.has_member(peer)).collect();
        let roster = &group.queue.roster;
        let mut others = (0..roster.size()).map(|rank| roster.peer(rank)).filter(|&peer| peer != view.me);
        let stranger = others.find(|peer| !remaining.contains(peer));
        let lowest = remaining.first().copied().filter(|_| stranger.is_none());
        let closed = &mut watchdog(&mut self.watchdogs, group).closed;
        remaining.retain(|peer| {
            !closed.get_mut(peer).is_some_and(|closed| view.timers.has_lasted(&mut closed.noticed_at, GRACE))
        });
        lost.iter().for_each(|lost| _ = remaining.remove(&lost.peer));
        Senders {
            all_left: lowest.filter(|_| remaining.is_empty()),
            remaining: remaining.into_iter().collect(),
            stranger,
            fault: missed.map(LostPeer::fault),
        }
    }
}

fn has_expired(timers: &mut Timers, transfer: &TransferStatus) -> bool {
    !transfer.is_deferred
        && !transfer.is_patient
        && timers.has_passed(transfer.stalled_since, transfer.timeout)
}

/// Fails each transfer alone if it may, and otherwise its group.
fn give_verdicts<L: ?Sized, O>(view: &mut View<L, O>, mut faults: Vec<(&TransferStatus, Fault)>) {
    // A group keeps its first fault, which should be that of its oldest call.
    faults.sort_by_key(|(transfer, _)| transfer.serial);
    let mut alone = BTreeMap::<_, FxHashMap<_, _>>::new();
    for (transfer, fault) in faults {
        let fault = if transfer.is_abandoned { Fault::Cancelled } else { fault };
        if transfer.is_isolated || fault == Fault::Cancelled {
            alone.entry(transfer.record.group).or_default().insert(transfer.serial, fault);
        } else {
            view.fail(transfer.record.group, fault);
        }
    }
    view.verdicts.extend(alone.into_iter().map(|(group, faults)| Verdict::FailAlone(group, faults)));
}

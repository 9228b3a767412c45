//! Watches the pending sends, receives and one-sided calls.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::reach::Expiry;
use super::{Detector, GRACE, LostPeer, SHORT_GRACE, Timers, View, first_hand, probe_pause, watchdog};
use crate::dispatch::TransferStatus;
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank};
use crate::group::OpenGroup;
use crate::link::Link;
use crate::operation::Operation;

/// The members that could end a wait for any rank. This is worked out once for each group and tick.
struct Senders {
    /// The other members that this rank knows of, and that have neither gone nor closed the group.
    remaining: Vec<usize>,
    /// The lowest other member, if every other member has gone or closed the group.
    all_left: Option<usize>,
    /// A member has gone, and not in good order.
    fault: Option<Fault>,
    are_probed: bool,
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

    /// Probes the peers that transfers wait for, and fails the groups of those that cannot end. Nothing more will
    /// come from the `lost` peers.
    pub fn check_transfers<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        transfers: &[TransferStatus],
        lost: &[LostPeer],
    ) {
        self.watchdogs.values_mut().for_each(|watchdog| watchdog.transfer_blame = None);
        let lost_by_peer: FxHashMap<usize, &LostPeer> = lost.iter().map(|lost| (lost.peer, lost)).collect();
        let (mut senders, mut faults, mut probes) = (FxHashMap::default(), Vec::new(), BTreeSet::new());
        for transfer in transfers {
            let Some(group) = view.groups.open.get(&transfer.record.group) else { continue };
            let probe = |peer| (peer, transfer.record.group, group.queue.next_seq());
            let fault = if let Some(peer) = transfer.peer {
                let fault = self.check_with_peer(view, transfer, peer, lost_by_peer.get(&peer).copied());
                if fault.is_none() && peer != view.me && self.is_probe_due(view.timers, transfer) {
                    probes.insert(probe(peer));
                }
                fault
            } else {
                let senders =
                    senders.entry(transfer.record.group).or_insert_with(|| self.senders(view, group, lost));
                if self.is_probe_due(view.timers, transfer)
                    && !std::mem::replace(&mut senders.are_probed, true)
                {
                    probes.extend(senders.remaining.iter().copied().map(probe));
                }
                self.check_with_any(view, group, transfer, senders)
            };
            faults.extend(fault.map(|fault| (transfer.serial, transfer.record.group, fault)));
        }
        let is_suspect = |&(peer, ..): &(usize, _, _)| self.reach.is_silent(view.timers, peer, 2 * GRACE);
        if let Some((suspect, ..)) = probes.iter().copied().find(is_suspect)
            && let Some(timeout) = transfers.iter().map(|transfer| transfer.timeout).min()
        {
            // A dial would fail if the member has left, and a receive from any rank would take that for a death.
            self.reach.ping_witnesses(view, suspect, timeout, std::iter::empty());
        }
        for (peer, group, seq) in probes {
            self.transfers_probed_at = view.timers.now();
            self.reach.probe(view, peer, group, seq);
        }
        // A group keeps its first fault, which should be that of its oldest call.
        faults.sort_by_key(|&(serial, ..)| serial);
        faults.into_iter().for_each(|(_, group, fault)| view.fail(group, fault));
    }

    fn is_probe_due(&self, timers: &mut Timers, transfer: &TransferStatus) -> bool {
        let TransferStatus { stalled_since: since, timeout, .. } = *transfer;
        let pause = probe_pause(self.transfers_probed_at.saturating_sub(since), timeout);
        let is_due = timers.has_passed(since.max(self.transfers_probed_at), pause);
        if is_due {
            timers.tick_within(probe_pause(timers.now() - since, timeout));
        }
        is_due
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
        let has_expired = has_expired(timers, transfer);
        let heard = watchdog.transfer_answers.get(&peer).copied().filter(|blame| blame.hops > 0);
        let is_suspect = self.reach.is_silent(timers, peer, timeout.min(2 * GRACE));
        // A transfer may wait in the background and hold nothing up, so only silence and this rank's own device
        // are passed on to other ranks.
        let silent = match is_suspect {
            true => Some(first_hand(peer, Stall::Silent)),
            false if transfer.awaits_device => Some(first_hand(view.me, Stall::Device)),
            false => heard.filter(|blame| blame.stalled.state.is_silence()),
        };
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
        let stalled = if !has_expired && !is_hopeless {
            return None;
        } else if transfer.awaits_device {
            StalledRank { peer: view.me, state: Stall::Device }
        } else if self.reach.is_silent(timers, peer, timeout) {
            StalledRank { peer, state: Stall::Silent }
        } else {
            let state = if transfer.is_matched { Stall::Slow } else { Stall::Absent };
            heard.map_or(StalledRank { peer, state }, |blame| blame.stalled)
        };
        Some(self.reach.explain(view, group, Expiry { record: &transfer.record, stalled, after: timeout }))
    }

    /// Checks a receive from any rank, or a wait for a signal.
    fn check_with_any<L: Link + ?Sized, O: Operation>(
        &self,
        view: &mut View<L, O>,
        group: &OpenGroup<O>,
        transfer: &TransferStatus,
        senders: &Senders,
    ) -> Option<Fault> {
        let after = transfer.timeout;
        // A receive may still be matched by its own rank, so only a wait for a signal fails when all have left.
        let left = senders.all_left.filter(|_| transfer.is_signal_wait);
        let left = left.map(|peer| Fault::Lost { peer, how: DisconnectReason::Left });
        let expired = has_expired(view.timers, transfer).then(|| {
            match senders.remaining.iter().find(|&&peer| self.reach.is_silent(view.timers, peer, after)) {
                Some(&peer) => {
                    let stalled = StalledRank { peer, state: Stall::Silent };
                    self.reach.explain(view, group, Expiry { record: &transfer.record, stalled, after })
                }
                None => Fault::NoSender { peer: view.me, after, expired: transfer.record.describe(view.me) },
            }
        });
        senders.fault.clone().or(left).or(expired)
    }

    fn senders<L: Link + ?Sized, O: Operation>(
        &mut self,
        view: &mut View<L, O>,
        group: &OpenGroup<O>,
        lost: &[LostPeer],
    ) -> Senders {
        // A member that is said to be dead may have no link here. Dialling it will tell.
        self.deaths.iter().filter(|&&dead| group.has_member(dead)).for_each(|&dead| view.dial(dead));
        // Any other member could still send, so one that has left in good order is not missed.
        let missed =
            lost.iter().find(|lost| lost.how != DisconnectReason::Left && group.has_member(lost.peer));

        let known = view.mux.peers().map(|(peer, _)| peer);
        let mut remaining: BTreeSet<usize> =
            known.filter(|&peer| peer != view.me && group.has_member(peer)).collect();
        let lowest = remaining.first().copied().filter(|_| remaining.len() == group.queue.roster.size() - 1);
        let closed = &mut watchdog(&mut self.watchdogs, group).closed;
        remaining.retain(|peer| {
            !closed.get_mut(peer).is_some_and(|closed| view.timers.has_lasted(&mut closed.noticed_at, GRACE))
        });
        lost.iter().for_each(|lost| _ = remaining.remove(&lost.peer));
        Senders {
            all_left: lowest.filter(|_| remaining.is_empty()),
            remaining: remaining.into_iter().collect(),
            fault: missed.map(LostPeer::fault),
            are_probed: false,
        }
    }
}

fn has_expired(timers: &mut Timers, transfer: &TransferStatus) -> bool {
    !transfer.is_patient && timers.has_passed(transfer.stalled_since, transfer.timeout)
}

//! Finds out whose fault it is when a peer does not answer.
//!
//! Silence alone does not say which end is broken. So a rank whose probe goes unanswered pings other ranks as
//! witnesses, and blames itself if it hears from none. A rank that cannot open sockets tells all others so.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Timers, View, silence};
use crate::control::{ControlMessage, Shortage};
use crate::fault::{DisconnectReason, Fault, Stall, StalledRank, truncate};
use crate::frame::GroupId;
use crate::group::OpenGroup;
use crate::link::Link;
use crate::mux::PeerLink;
use crate::operation::Operation;
use crate::recorder::Record;

/// How many witnesses are pinged beside each round of probes.
const WITNESSES: usize = 4;
/// No more witnesses are tried once so many peers have left a question unanswered.
const UNANSWERED_LIMIT: usize = 32;
/// How many ranks' shortages are followed.
const SHORTAGE_LIMIT: usize = 16;
/// A rank reports its shortage once a second. One that has not been reported for this long is over.
const SHORTAGE_EXPIRY: Duration = Duration::from_secs(3);
/// After so many reports in a row, a shortage is not expected to pass. The calls that it holds up then fail.
const LASTING_REPORTS: u32 = 10;

#[derive(Default)]
pub(super) struct Reach {
    /// When the oldest unanswered probe or ping to each peer was sent.
    unanswered: FxHashMap<usize, Duration>,
    /// When the last control message came, from any peer.
    heard_at: Duration,
    /// The latest error of the dials to each peer whose link has never opened.
    dial_failures: FxHashMap<usize, String>,
    shortages: FxHashMap<usize, KnownShortage>,
}

/// A call that has waited `after` for a stalled rank.
pub(super) struct Expiry<'a> {
    pub record: &'a Record,
    pub stalled: StalledRank,
    pub after: Duration,
}

struct KnownShortage {
    latest: Shortage,
    reported_ns: u64,
    reports_in_a_row: u32,
}

impl KnownShortage {
    fn is_current(&self, now_ns: u64) -> bool {
        Duration::from_nanos(now_ns.saturating_sub(self.reported_ns)) < SHORTAGE_EXPIRY
    }
}

/// # Probes
impl Reach {
    pub fn mark_answered(&mut self, peer: usize, now: Duration) {
        self.unanswered.remove(&peer);
        self.heard_at = now;
    }

    pub fn probe<L: ?Sized, O>(&mut self, view: &mut View<L, O>, peer: usize, group: GroupId, seq: u32) {
        self.ask(view, peer, ControlMessage::Probe { group, seq });
    }

    /// Pings a few peers that owe no answer: those that have a link, and then some of `others`.
    pub fn ping_witnesses<L: Link + ?Sized, O>(
        &mut self,
        view: &mut View<L, O>,
        others: impl Iterator<Item = usize>,
    ) {
        let (me, mux) = (view.me, view.mux);
        self.unanswered.retain(|&peer, _| mux.peer(peer).is_none_or(|state| state.disconnect.is_none()));
        let unlinked = others.filter(|&peer| peer != me && mux.peer(peer).is_none());
        let witnesses =
            mux.connected_peers(me).chain(unlinked).filter(|peer| !self.unanswered.contains_key(peer));
        let count = WITNESSES.min(UNANSWERED_LIMIT.saturating_sub(self.unanswered.len()));
        for peer in witnesses.take(count).collect::<Vec<_>>() {
            self.ask(view, peer, ControlMessage::Ping);
        }
    }

    pub fn is_silent(&self, timers: &mut Timers, peer: usize, timeout: Duration) -> bool {
        self.unanswered.get(&peer).is_some_and(|&at| timers.has_passed(at, silence(timeout)))
    }

    /// Whether several peers are silent, and no other has been heard meanwhile.
    pub fn hears_nobody(&self, timers: &mut Timers, timeout: Duration) -> bool {
        timers.has_passed(self.heard_at, silence(timeout))
            && self.unanswered.keys().filter(|&&peer| self.is_silent(timers, peer, timeout)).count() >= 2
    }

    fn ask<L: ?Sized, O>(&mut self, view: &mut View<L, O>, peer: usize, question: ControlMessage) {
        self.unanswered.entry(peer).or_insert(view.timers.now());
        view.dial(peer);
        view.send(peer, question);
    }
}

/// # Causes
impl Reach {
    pub fn note_dial_failure(&mut self, peer: usize, why: String) {
        self.dial_failures.insert(peer, why);
    }

    /// The report of a shortage that this rank's own transport has met.
    pub fn own_shortage(&self, me: usize, what: String) -> Shortage {
        let number = self.shortages.get(&me).map_or(0, |known| known.latest.number + 1);
        Shortage { peer: me, number, what }
    }

    /// Notes a report, and passes it on over every link if it is news.
    pub fn handle_shortage<L: Link + ?Sized, O>(&mut self, view: &mut View<L, O>, mut latest: Shortage) {
        let known = self.shortages.get(&latest.peer);
        let has_room = self.shortages.len() < SHORTAGE_LIMIT || latest.peer == view.me;
        if !known.map_or(has_room, |known| known.latest.number < latest.number) {
            return;
        }
        truncate(&mut latest.what);
        let earlier =
            known.filter(|known| known.is_current(view.now_ns)).map_or(0, |known| known.reports_in_a_row);
        for peer in view.mux.connected_peers(view.me).filter(|&peer| peer != latest.peer) {
            view.send(peer, ControlMessage::Shortage(Box::new(latest.clone())));
        }
        let known =
            KnownShortage { latest, reported_ns: view.now_ns, reports_in_a_row: earlier.saturating_add(1) };
        self.shortages.insert(known.latest.peer, known);
    }

    /// Whether a member's shortage has lasted so long that a call need not wait out its timeout for a silent rank.
    pub fn has_lasting_shortage<O: Operation>(&self, group: &OpenGroup<O>, now_ns: u64) -> bool {
        self.shortage_in(group, now_ns).is_some_and(|known| known.reports_in_a_row >= LASTING_REPORTS)
    }

    /// The fault of a call that has expired. Silence is put down to its likeliest cause.
    pub fn explain<L: Link + ?Sized, O: Operation>(
        &self,
        view: &mut View<L, O>,
        group: &OpenGroup<O>,
        Expiry { record, stalled, after }: Expiry,
    ) -> Fault {
        let me = view.me;
        let timeout = |stalled| Fault::Timeout { stalled, after, expired: Some(record.describe(me)) };
        let unreachable =
            |peer, why: &str| Fault::Lost { peer, how: DisconnectReason::Unreachable(why.to_owned()) };
        if !stalled.state.is_silence() {
            timeout(stalled)
        } else if let Some(KnownShortage { latest, .. }) = self.shortage_in(group, view.now_ns) {
            unreachable(latest.peer, &latest.what)
        } else if self.hears_nobody(view.timers, after) {
            timeout(StalledRank { peer: me, state: Stall::HearsNobody })
        } else if let Some(why) = self.dial_failures.get(&stalled.peer)
            && view.mux.peer(stalled.peer).is_some_and(PeerLink::is_opening)
        {
            unreachable(stalled.peer, why)
        } else {
            timeout(stalled)
        }
    }

    fn shortage_in<O: Operation>(&self, group: &OpenGroup<O>, now_ns: u64) -> Option<&KnownShortage> {
        let current = self.shortages.values().filter(|known| known.is_current(now_ns));
        current.filter(|known| group.has_member(known.latest.peer)).min_by_key(|known| known.latest.peer)
    }
}

//! Sends and receives, matched by group, sender and tag.
//!
//! A send is announced by an offer, which carries the content if that is short. The receiver accepts
//! it once a receive matches, and only then does longer content travel, straight into its buffer. So:
//!
//! - A send ends when it has been matched, whatever its size. No program works only for small messages.
//! - Content never waits in a link, so a message that nobody has asked for blocks nothing behind it.
//! - What a rank holds of unmatched messages is bounded for each peer.
//!
//! Accesses to symmetric memory and waits for its signals are letters too, and share the channel.

mod access;
mod correspondence;
mod passage;
mod pending;
mod service;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use self::access::Accesses;
use self::correspondence::Correspondence;
pub(super) use self::pending::Pending;
use self::service::{Service, Windows};
use super::Success;
use super::wire::{MAIL, Port, Wire};
use crate::fault::{CallReport, Fault};
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::operation::Operation;
use crate::recorder::Record;
use crate::rma::{Compare, Exposed, RmaOp, Window, find_signal};

/// A peer is read for at most this many frames before others get their turn.
const BURST_FRAMES: usize = 16;

/// A send or a receive.
pub(super) struct Letter<M> {
    /// The signature has the tag in place of a root.
    pub record: Record,
    pub timeout: Duration,
    pub memory: M,
}

impl<M> Letter<M> {
    /// A receive from any rank has none until it is matched.
    pub fn peer(&self) -> Option<usize> {
        self.record.peer.map(|peer| peer as usize)
    }
}

/// What is waiting under one tag of one group. A receive and an offer that match never wait together.
struct Pigeonhole<M> {
    receives: VecDeque<Pending<M>>,
    offers: VecDeque<(usize, u32)>,
}

/// A wait for one of some signals.
struct Vigil<M> {
    pending: Pending<M>,
    window: Arc<dyn Window>,
    indices: Arc<[usize]>,
    /// Nothing once the wait has been given up.
    compare: Option<Compare>,
}

/// What a pass over the mail reports.
pub(super) enum Delivery<M> {
    Done(Success, Letter<M>),
    Failed(GroupId, Fault),
}

pub(super) struct Mail<M> {
    me: usize,
    peers: FxHashMap<usize, Correspondence<M>>,
    pigeonholes: FxHashMap<(GroupId, u32), Pigeonhole<M>>,
    one_sided: FxHashMap<usize, (Accesses<M>, Service)>,
    windows: Windows,
    /// The groups whose members may access this rank at any time.
    served: Vec<GroupId>,
    vigils: Vec<Vigil<M>>,
    /// How many letters need each peer's link. `None` counts receives from anyone.
    interest: FxHashMap<Option<usize>, usize>,
    visiting: Vec<usize>,
    /// The peers with which a letter has ended since the deadlines were last looked at.
    has_delivered: FxHashSet<usize>,
    pub deliveries: Vec<Delivery<M>>,
}

impl<M> Default for Pigeonhole<M> {
    fn default() -> Self {
        Self { receives: VecDeque::new(), offers: VecDeque::new() }
    }
}

impl<M: Operation> Mail<M> {
    pub fn new(me: usize) -> Self {
        Self {
            me,
            peers: FxHashMap::default(),
            pigeonholes: FxHashMap::default(),
            one_sided: FxHashMap::default(),
            windows: Windows::default(),
            served: Vec::new(),
            vigils: Vec::new(),
            interest: FxHashMap::default(),
            visiting: Vec::new(),
            has_delivered: FxHashSet::default(),
            deliveries: Vec::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.interest.is_empty()
    }

    pub fn send(&mut self, letter: Letter<M>) {
        let peer = letter.peer().expect("a send has a destination");
        let pending = self.admit(letter);
        self.peers.entry(peer).or_default().send(pending);
    }

    pub fn recv(&mut self, letter: Letter<M>) {
        let (key, from) = ((letter.record.group, letter.record.signature.root), letter.peer());
        let pending = self.admit(letter);
        let hole = self.pigeonholes.entry(key).or_default();
        let found = hole.offers.iter().position(|&(peer, _)| from.is_none_or(|from| from == peer));
        match found.and_then(|index| hole.offers.remove(index)) {
            Some((peer, id)) => self.pair(peer, id, pending),
            None => hole.receives.push_back(pending),
        }
        self.tidy(key);
    }

    pub fn run(&mut self, errand: RmaOp, letter: Letter<M>) {
        let (peer, pending) = (letter.peer(), self.admit(letter));
        match errand {
            RmaOp::Access(access) => {
                self.one_sided
                    .entry(peer.expect("an access has a target"))
                    .or_default()
                    .0
                    .push(access, pending);
            }
            RmaOp::WaitUntil(window, indices, compare) => {
                self.vigils.push(Vigil { pending, window, indices, compare: Some(compare) })
            }
        }
    }

    pub fn expose(&mut self, key: (GroupId, u64), window: Option<Exposed>) {
        self.windows.remove(&key);
        self.windows.extend(window.map(|window| (key, window)));
    }

    pub fn serve(&mut self, group: GroupId) {
        if !self.served.contains(&group) {
            self.served.push(group);
            *self.interest.entry(None).or_default() += 1;
        }
    }

    pub fn announce_sleep(&self) {
        self.vigils.iter().for_each(|vigil| vigil.window.announce_sleep());
    }

    /// Has a wait end in the next pass. Returns whether there is such a one.
    pub fn cancel_signal_wait(&mut self, is_it: impl Fn(&M) -> bool) -> bool {
        let vigil = self.vigils.iter_mut().find(|vigil| is_it(&vigil.pending.letter.memory));
        vigil.map(|vigil| vigil.compare = None).is_some()
    }

    /// Puts off the deadlines of the letters that only queue behind others which have moved since the last time.
    pub fn excuse_queued(&mut self) {
        let mut moving = std::mem::take(&mut self.has_delivered);
        let has_moved = |pending: &&mut Pending<M>| pending.done > 0 && pending.stalled_since.is_none();
        moving.extend(self.pending().filter(has_moved).filter_map(|pending| pending.letter.peer()));
        for peer in moving {
            let accesses =
                self.one_sided.get_mut(&peer).into_iter().flat_map(|(accesses, _)| accesses.pending());
            let letters = self.peers.get_mut(&peer).into_iter().flat_map(Correspondence::pending);
            let queued = accesses.chain(letters.filter(|pending| pending.matched));
            queued.filter(|pending| !pending.awaits_device).for_each(|pending| pending.stalled_since = None);
        }
    }

    /// Moves the mail of every peer that a letter needs. Offers for retired groups are dropped.
    pub fn advance<L: Link + ?Sized>(&mut self, wire: &mut Wire<L>, is_retired: impl Fn(GroupId) -> bool) {
        let mut visiting = std::mem::take(&mut self.visiting);
        visiting.extend(self.interest.keys().flatten());
        if self.interest.contains_key(&None) {
            visiting.extend(wire.peers.keys().filter(|&&peer| !self.interest.contains_key(&Some(peer))));
        }
        for peer in visiting.drain(..) {
            let mut port = wire.port(MAIL, peer);
            for _ in 0..BURST_FRAMES {
                if self
                    .one_sided
                    .get_mut(&peer)
                    .is_some_and(|(_, service)| service.is_landing(&mut port, &self.windows))
                {
                    break;
                }
                match port.peek().map(|arrival| self.read(peer, &mut port, &arrival, &is_retired)) {
                    Some(Ok(true)) => {}
                    Some(Err(corrupt)) => port.distrust(corrupt),
                    Some(Ok(false)) | None => break,
                }
            }
            self.peers.entry(peer).or_default().write(&mut port);
            if let Some((accesses, service)) = self.one_sided.get_mut(&peer) {
                service.write(&mut port);
                accesses.write(&mut port);
                let failed =
                    |(group, message)| Delivery::Failed(group, Fault::Device { peer: self.me, message });
                self.deliveries.extend(service.device_error.take().map(failed));
            }
            wire.flush();
            let mut port = wire.port(MAIL, peer);
            while let Some(pending) = self.peers.get_mut(&peer).and_then(|mail| mail.pop_flushed(&mut port)) {
                self.deliver(pending, Success::Peer(peer));
            }
            while let Some((pending, is_refused)) =
                self.one_sided.get_mut(&peer).and_then(|(accesses, _)| accesses.pop_ended(&mut port))
            {
                self.deliver(pending, if is_refused { Success::Freed(peer) } else { Success::Peer(peer) });
            }
        }
        self.visiting = visiting;
        for at in (0..self.vigils.len()).rev() {
            let Vigil { window, indices, compare, .. } = &self.vigils[at];
            if let Some((index, value)) =
                compare.map_or(Some((0, 0)), |compare| find_signal(&**window, indices, compare))
            {
                let Vigil { pending, .. } = self.vigils.swap_remove(at);
                self.deliver(pending, Success::Signal(index, value));
            }
        }
    }

    fn deliver(&mut self, Pending { letter, .. }: Pending<M>, success: Success) {
        self.has_delivered.extend(letter.peer());
        self.release(letter.peer());
        self.deliveries.push(Delivery::Done(success, letter));
    }

    pub fn pending(&mut self) -> impl Iterator<Item = &mut Pending<M>> {
        let posted = self.pigeonholes.values_mut().flat_map(|hole| &mut hole.receives);
        posted
            .chain(self.peers.values_mut().flat_map(Correspondence::pending))
            .chain(self.one_sided.values_mut().flat_map(|(accesses, _)| accesses.pending()))
            .chain(self.vigils.iter_mut().map(|vigil| &mut vigil.pending))
    }

    /// Removes all of a group's mail, and returns its letters.
    pub fn withdraw(&mut self, group: GroupId) -> Vec<Letter<M>> {
        let holes = self.pigeonholes.extract_if(|&(owner, _), _| owner == group);
        let mut withdrawn: Vec<Pending<M>> = holes.flat_map(|(_, hole)| hole.receives).collect();
        self.peers.values_mut().for_each(|mail| mail.withdraw(group, &mut withdrawn));
        self.one_sided.values_mut().for_each(|(accesses, _)| accesses.withdraw(group, &mut withdrawn));
        withdrawn.extend(
            self.vigils
                .extract_if(.., |vigil| vigil.pending.letter.record.group == group)
                .map(|vigil| vigil.pending),
        );
        if self.served.extract_if(.., |served| *served == group).count() > 0 {
            self.release(None);
        }
        withdrawn.iter().for_each(|pending| self.release(pending.letter.peer()));
        withdrawn.into_iter().map(|pending| pending.letter).collect()
    }

    fn admit(&mut self, letter: Letter<M>) -> Pending<M> {
        *self.interest.entry(letter.peer()).or_default() += 1;
        Pending::new(letter)
    }

    fn release(&mut self, peer: Option<usize>) {
        let count = self.interest.entry(peer).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.interest.remove(&peer);
        }
    }

    fn tidy(&mut self, key: (GroupId, u32)) {
        if self.pigeonholes.get(&key).is_some_and(|hole| hole.receives.is_empty() && hole.offers.is_empty()) {
            self.pigeonholes.remove(&key);
        }
    }

    /// Handles the head frame. Returns whether that was any progress.
    fn read<L: Link + ?Sized>(
        &mut self,
        peer: usize,
        port: &mut Port<L>,
        arrival: &Arrival,
        is_retired: impl Fn(GroupId) -> bool,
    ) -> Result<bool, Corrupt> {
        let Header { kind, seq: id, group, .. } = arrival.header;
        if kind == Kind::Access as u8 {
            return self.one_sided.entry(peer).or_default().1.take(port, arrival, &self.windows);
        } else if kind == Kind::Reply as u8 {
            return self.one_sided.entry(peer).or_default().0.take_reply(port, arrival);
        }
        let mail = self.peers.entry(peer).or_default();
        if kind == Kind::Accept as u8 {
            mail.on_accepted(id);
        } else if kind == Kind::Offer as u8 && !mail.holds_offer(id) && !is_retired(group) {
            mail.on_offer(arrival)?;
            self.sort(peer, &arrival.header);
        }
        self.peers.entry(peer).or_default().take_content(port, arrival)
    }

    /// Finds the receive for a new offer, or leaves the offer for one to find.
    fn sort(&mut self, peer: usize, offer: &Header) {
        let key = (offer.group, offer.signature.root);
        let hole = self.pigeonholes.entry(key).or_default();
        let found =
            hole.receives.iter().position(|receive| receive.letter.peer().is_none_or(|from| from == peer));
        match found.and_then(|index| hole.receives.remove(index)) {
            Some(receive) => self.pair(peer, offer.seq, receive),
            None => hole.offers.push_back((peer, offer.seq)),
        }
        self.tidy(key);
    }

    fn pair(&mut self, peer: usize, id: u32, mut receive: Pending<M>) {
        *self.interest.entry(Some(peer)).or_default() += 1;
        self.release(receive.letter.peer());
        receive.letter.record.peer = Some(peer as u32);
        let Record { group, signature: ours, origin, .. } = receive.letter.record;
        if let Err(theirs) = self.peers.entry(peer).or_default().pair(id, receive) {
            let sender = CallReport { peer, signature: Some(theirs), origin: None };
            let calls = Box::new([sender, CallReport::of(self.me, ours, origin)]);
            self.deliveries.push(Delivery::Failed(group, Fault::Mismatch { seq: None, calls }));
        }
    }
}

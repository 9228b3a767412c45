//! Sends and receives, matched by group, sender and tag.
//!
//! A send is announced by an offer, which carries the content if that is short (the eager protocol). The receiver
//! accepts the offer once a receive matches it. Only then does longer content travel, straight into its buffer
//! (the rendezvous protocol). Invariants:
//!
//! - A send ends only when it has been matched, whatever its size. So no program works only for small messages.
//! - Content never waits in a link, so a message that nobody has asked for blocks nothing behind it.
//! - What a rank holds of unmatched messages is bounded for each peer.

mod peer;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use self::peer::PeerQueues;
use crate::fault::{CallReport, Fault};
use crate::finished::Success;
use crate::frame::{Corrupt, GroupId, Header};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::recorder::Record;
use crate::transfer::{Tracker, Transfer};

/// A group and a tag. A signature has the tag in place of its root.
type MatchKey = (GroupId, u32);

/// What waits under one key. A receive and an offer that match never wait together.
struct MatchQueue<O> {
    receives: VecDeque<Transfer<O>>,
    /// Each with its sender and its number.
    offers: VecDeque<(usize, u32)>,
}

impl<O> Default for MatchQueue<O> {
    fn default() -> Self {
        Self { receives: VecDeque::new(), offers: VecDeque::new() }
    }
}

pub struct P2p<O> {
    me: usize,
    peers: FxHashMap<usize, PeerQueues<O>>,
    unmatched: FxHashMap<MatchKey, MatchQueue<O>>,
}

impl<O: Operation> P2p<O> {
    pub fn new(me: usize) -> Self {
        Self { me, peers: FxHashMap::default(), unmatched: FxHashMap::default() }
    }

    pub fn send(&mut self, send: Transfer<O>) {
        self.peer(send.peer().expect("a send has a destination")).push_send(send);
    }

    pub fn recv(&mut self, receive: Transfer<O>, tracker: &mut Tracker<O>) {
        let (key, from) = ((receive.record.group, receive.record.signature.root), receive.peer());
        let queue = self.unmatched.entry(key).or_default();
        let found = queue.offers.iter().position(|&(peer, _)| from.is_none_or(|from| from == peer));
        match found.and_then(|index| queue.offers.remove(index)) {
            Some(offer) => self.pair(key, offer, receive, tracker),
            None => queue.receives.push_back(receive),
        }
    }

    /// Finds the receive for an offer, or leaves the offer for a receive to find. An offer that arrives in pieces
    /// comes here once for each.
    pub fn handle_offer(
        &mut self,
        peer: usize,
        offer: &Header,
        tracker: &mut Tracker<O>,
    ) -> Result<(), Corrupt> {
        if !self.peer(peer).insert_offer(offer)? {
            return Ok(());
        }
        let key = (offer.group, offer.signature.root);
        let queue = self.unmatched.entry(key).or_default();
        let found = queue.receives.iter().position(|receive| receive.peer().is_none_or(|from| from == peer));
        match found.and_then(|index| queue.receives.remove(index)) {
            Some(receive) => self.pair(key, (peer, offer.seq), receive, tracker),
            None => queue.offers.push_back((peer, offer.seq)),
        }
        Ok(())
    }

    /// Consumes what has arrived of an offer, an acceptance or content. Returns whether that was any progress.
    pub fn handle_frame<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        self.peer(channel.peer()).read(channel, arrival)
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        if let Some(queues) = self.peers.get_mut(&channel.peer()) {
            queues.write(channel);
        }
    }

    pub fn finish_flushed<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, tracker: &mut Tracker<O>) {
        let Some(queues) = self.peers.get_mut(&channel.peer()) else { return };
        while let Some(transfer) = queues.pop_flushed(channel) {
            tracker.finish(transfer, Success::Peer(channel.peer()));
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        let unmatched = self.unmatched.values_mut().flat_map(|queue| &mut queue.receives);
        unmatched.chain(self.peers.values_mut().flat_map(PeerQueues::transfers))
    }

    /// Drops a group's offers, and moves its transfers to `withdrawn`.
    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        let queues = self.unmatched.extract_if(|&(owner, _), _| owner == group);
        withdrawn.extend(queues.flat_map(|(_, queue)| queue.receives));
        self.peers.values_mut().for_each(|queues| queues.withdraw(group, withdrawn));
    }

    fn peer(&mut self, peer: usize) -> &mut PeerQueues<O> {
        self.peers.entry(peer).or_insert_with(PeerQueues::new)
    }

    /// Joins an offer and a receive, one of which has just left the queue of this key.
    fn pair(
        &mut self,
        key: MatchKey,
        (peer, id): (usize, u32),
        mut receive: Transfer<O>,
        tracker: &mut Tracker<O>,
    ) {
        if self.unmatched.get(&key).is_some_and(|queue| queue.receives.is_empty() && queue.offers.is_empty())
        {
            self.unmatched.remove(&key);
        }
        tracker.add_reader(Some(peer));
        tracker.remove_reader(receive.peer());
        receive.record.peer = Some(peer as u32);
        let Record { group, signature: ours, origin, .. } = receive.record;
        if let Err(theirs) = self.peer(peer).pair(id, receive) {
            let sender = CallReport { signature: Some(theirs), ..CallReport::unknown(peer) };
            let calls = Box::new([sender, CallReport::of(self.me, ours, origin)]);
            tracker.fail(group, Fault::Mismatch { seq: None, calls });
        }
    }
}

//! Sends and receives, matched by group, sender and tag.
//!
//! A send is announced by an offer, which carries the content if that is short (the eager protocol). The receiver
//! accepts the offer once a receive matches it. Only then does longer content travel, straight into its buffer
//! (the rendezvous protocol). Between two devices, the vendor's library may [carry it](crate::transfer::negotiation). Invariants:
//!
//! - A send ends only when it has been matched, whatever its size. So no program works only for small messages.
//! - Content never waits in a link, so a message that nobody has asked for blocks nothing behind it.
//! - What a rank holds of unmatched messages is bounded for each peer.

mod peer;
mod unmatched;

use rustc_hash::FxHashMap;

use self::peer::PeerQueues;
use self::unmatched::{OfferId, Unmatched};
use crate::fault::{CallReport, Fault};
use crate::finished::Success;
use crate::frame::{Corrupt, GroupId, Header};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::recorder::Record;
use crate::transfer::{Tracker, Transfer, TransferId};

pub struct P2p<O> {
    me: usize,
    peers: FxHashMap<usize, PeerQueues<O>>,
    unmatched: Unmatched<O>,
}

impl<O: Operation> P2p<O> {
    pub fn new(me: usize) -> Self {
        Self { me, peers: FxHashMap::default(), unmatched: Unmatched::new() }
    }

    pub fn send(&mut self, send: Transfer<O>) {
        self.peer(send.peer().expect("a send has a destination")).push_send(send);
    }

    pub fn recv(&mut self, receive: Transfer<O>, tracker: &mut Tracker<O>) {
        if let Some((offer, receive)) = self.unmatched.add_receive(receive) {
            self.pair(offer, receive, tracker);
        }
    }

    /// Notes that nobody wants a receive's result, and cancels it if `at_once`. One that has its message goes on.
    pub fn abandon(&mut self, id: TransferId, at_once: bool, tracker: &mut Tracker<O>) {
        match at_once {
            true => self.unmatched.take_receive(id).into_iter().for_each(|receive| tracker.cancel(receive)),
            false => self.unmatched.receive(id).into_iter().for_each(|receive| receive.is_abandoned = true),
        }
    }

    /// Cancels a group's abandoned receives that have no message yet.
    pub fn cancel_abandoned(&mut self, group: GroupId, tracker: &mut Tracker<O>) {
        let abandoned = self.unmatched.take_receives(group, |receive| receive.is_abandoned);
        abandoned.into_iter().for_each(|receive| tracker.cancel(receive));
    }

    /// Finds the receive for an offer, or leaves the offer for a receive to find. An offer that arrives in pieces
    /// comes here once for each.
    pub fn handle_offer(
        &mut self,
        peer: usize,
        offer: &Header,
        tracker: &mut Tracker<O>,
    ) -> Result<(), Corrupt> {
        let id = (peer, offer.seq);
        if self.peer(peer).insert_offer(offer)?
            && let Some(receive) = self.unmatched.add_offer(offer.group, offer.signature.root, id)
        {
            self.pair(id, receive, tracker);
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
        self.unmatched.receives().chain(self.peers.values_mut().flat_map(PeerQueues::transfers))
    }

    /// Drops a group's unmatched offers.
    pub fn forget(&mut self, group: GroupId) {
        for (peer, id) in self.unmatched.take_offers(group) {
            self.peer(peer).drop_offer(id);
        }
    }

    /// Moves a group's transfers to `withdrawn`. Its unmatched offers must have been dropped.
    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        withdrawn.extend(self.unmatched.take_receives(group, |_| true));
        self.peers.values_mut().for_each(|queues| queues.withdraw(group, withdrawn));
    }

    fn peer(&mut self, peer: usize) -> &mut PeerQueues<O> {
        self.peers.entry(peer).or_insert_with(|| PeerQueues::new(self.me))
    }

    fn pair(&mut self, (peer, id): OfferId, mut receive: Transfer<O>, tracker: &mut Tracker<O>) {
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

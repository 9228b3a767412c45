//! Sends and receives, matched by group, sender and tag.
//!
//! A send is announced by an offer, which carries the content if that is short (the eager protocol). The receiver
//! accepts the offer once a receive matches it. Only then does longer content travel, straight into its buffer
//! (the rendezvous protocol). Between two devices, the vendor's library may [carry it](crate::transfer::negotiation). Invariants:
//!
//! - A send ends only when it has been matched, whatever its size. So no program works only for small messages.
//! - Content never waits in a link, so a message that nobody has asked for blocks nothing behind it.
//! - What a rank holds of unmatched messages is bounded for each peer.
//! - The receiver alone decides whether an offer is matched or retracted, so a cancelled send is never received.

mod incoming;
mod outgoing;
mod peer;
mod unmatched;

use rustc_hash::FxHashMap;

use self::incoming::Retraction;
use self::peer::PeerQueues;
pub use self::unmatched::OfferId;
use self::unmatched::Unmatched;
use crate::fault::{CallReport, Fault};
use crate::finished::Success;
use crate::frame::{Corrupt, GroupId, Header};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::recorder::Record;
use crate::transfer::{Tracker, Transfer, TransferId};

/// Content up to this size travels with its offer.
const EAGER_MESSAGE_BYTES: usize = 16 << 10;
/// How much eager content may be unmatched.
const EAGER_TOTAL_BYTES: usize = 1 << 20;
/// How many offers may be unmatched. Later sends wait for their turn.
const OFFER_LIMIT: usize = 1 << 16;

pub struct P2p<O> {
    me: usize,
    peers: FxHashMap<usize, PeerQueues<O>>,
    unmatched: Unmatched<O>,
    /// How many offers have arrived.
    arrivals: u64,
}

impl<O: Operation> P2p<O> {
    pub fn new(me: usize) -> Self {
        Self { me, peers: FxHashMap::default(), unmatched: Unmatched::new(), arrivals: 0 }
    }

    /// Returns the number of the send's offer.
    pub fn send(&mut self, send: Transfer<O>) -> u32 {
        self.peer(send.peer().expect("a send has a destination")).outgoing.push(send)
    }

    pub fn recv(&mut self, receive: Transfer<O>, tracker: &mut Tracker<O>) {
        if let Some((offer, receive)) = self.unmatched.add_receive(receive) {
            self.pair(offer, receive, tracker);
        }
    }

    /// Notes that nobody wants a receive's result, and cancels it if `at_once`. Returns false, and does nothing, unless
    /// the receive is still without a message.
    pub fn abandon(&mut self, id: TransferId, at_once: bool, tracker: &mut Tracker<O>) -> bool {
        match at_once {
            true => self.unmatched.take_receive(id).map(|receive| tracker.cancel(receive)).is_some(),
            false => self.unmatched.receive(id).map(|receive| receive.is_abandoned = true).is_some(),
        }
    }

    /// Cancels a transfer of which the peer knows nothing. For a send that has been offered and not matched, returns the
    /// peer and the offer that it must be asked to retract.
    pub fn cancel(&mut self, id: TransferId, tracker: &mut Tracker<O>) -> Option<OfferId> {
        let Some((peer, offer)) = id.peer.zip(id.offer) else {
            tracker.fail_alone(self.unmatched.take_receive(id)?, Fault::Cancelled);
            return None;
        };
        let outgoing = &mut self.peer(peer).outgoing;
        outgoing
            .take_unoffered(id.serial)
            .into_iter()
            .for_each(|send| tracker.fail_alone(send, Fault::Cancelled));
        outgoing.is_unmatched(offer).then_some((peer, offer))
    }

    /// Forgets a peer's offer, unless a receive has matched it. Returns whether no receive will ever get it.
    pub fn handle_retract(&mut self, (peer, offer): OfferId, tracker: &mut Tracker<O>) -> bool {
        match self.peer(peer).incoming.retract(offer) {
            Retraction::TooLate => return false,
            Retraction::Dropped(listed) => self.unmatched.remove_offer(listed),
            Retraction::Unread => self.set_draining(peer, true, tracker),
        }
        true
    }

    pub fn handle_retracted(&mut self, (peer, offer): OfferId) {
        let PeerQueues { outgoing, flushing, .. } = self.peer(peer);
        outgoing.handle_retracted(offer, flushing);
    }

    /// Starts or stops reading a peer's link for the sake of retracted offers, which would otherwise fill it.
    pub fn set_draining(&mut self, peer: usize, is_draining: bool, tracker: &mut Tracker<O>) {
        let Some(queues) = self.peers.get_mut(&peer) else { return };
        match (std::mem::replace(&mut queues.is_draining, is_draining), is_draining) {
            (false, true) => tracker.add_reader(Some(peer)),
            (true, false) => tracker.remove_reader(Some(peer)),
            _ => {}
        }
    }

    /// Cancels a group's abandoned receives that have no message yet.
    pub fn cancel_abandoned(&mut self, group: GroupId, tracker: &mut Tracker<O>) {
        let abandoned = self.unmatched.take_receives(group, |receive| receive.is_abandoned);
        abandoned.into_iter().for_each(|receive| tracker.cancel(receive));
    }

    /// Finds the receive for an offer, or leaves the offer for a receive to find. An offer that arrives in pieces
    /// comes here once for each. One whose group `has_ended` is dropped.
    pub fn handle_offer(
        &mut self,
        peer: usize,
        header: &Header,
        has_ended: bool,
        tracker: &mut Tracker<O>,
    ) -> Result<(), Corrupt> {
        self.arrivals += 1;
        let (group, tag, id) = (header.group, header.signature.root, (peer, header.seq));
        let listed = TransferId { group, tag, peer: Some(peer), serial: self.arrivals, offer: None };
        let incoming = &mut self.peer(peer).incoming;
        if !incoming.is_new(header.seq) {
            if !incoming.awaits_retracted() {
                self.set_draining(peer, false, tracker);
            }
        } else if !has_ended {
            incoming.insert(header, listed)?;
            self.unmatched
                .add_offer(listed, id)
                .into_iter()
                .for_each(|receive| self.pair(id, receive, tracker));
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
        while let Some(mut transfer) = queues.flushing.pop(channel) {
            match transfer.fault.take() {
                Some(fault) => tracker.fail_alone(transfer, *fault),
                None => tracker.finish(transfer, Success::Peer(channel.peer())),
            }
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.unmatched.receives().chain(self.peers.values_mut().flat_map(PeerQueues::transfers))
    }

    /// Drops a group's unmatched offers.
    pub fn forget(&mut self, group: GroupId) {
        for (peer, id) in self.unmatched.take_offers(group) {
            self.peer(peer).incoming.drop_offer(id);
        }
    }

    /// Removes those of a group's transfers that are wanted.
    pub fn withdraw(&mut self, group: GroupId, is_wanted: impl Fn(&Transfer<O>) -> bool) -> Vec<Transfer<O>> {
        let is_wanted = |transfer: &Transfer<O>| transfer.record.group == group && is_wanted(transfer);
        let mut withdrawn = self.unmatched.take_receives(group, is_wanted);
        self.peers.values_mut().for_each(|queues| queues.withdraw(&is_wanted, &mut withdrawn));
        withdrawn
    }

    fn peer(&mut self, peer: usize) -> &mut PeerQueues<O> {
        self.peers.entry(peer).or_insert_with(|| PeerQueues::new(self.me))
    }

    fn pair(&mut self, (peer, id): OfferId, mut receive: Transfer<O>, tracker: &mut Tracker<O>) {
        tracker.add_reader(Some(peer));
        tracker.remove_reader(receive.peer());
        receive.record.peer = Some(peer as u32);
        let Record { group, signature: ours, origin, .. } = receive.record;
        if let Err(theirs) = self.peer(peer).incoming.pair(id, receive) {
            let sender = CallReport { signature: Some(theirs), ..CallReport::unknown(peer) };
            let calls = Box::new([sender, CallReport::of(self.me, ours, origin)]);
            tracker.fail(group, Fault::Mismatch { seq: None, calls });
        }
    }
}

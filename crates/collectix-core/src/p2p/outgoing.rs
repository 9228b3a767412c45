//! This rank's sends to one peer, from their offer until their last byte is in the link.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::peer::Flushing;
use super::{EAGER_MESSAGE_BYTES, EAGER_TOTAL_BYTES, OFFER_LIMIT};
use crate::fault::Fault;
use crate::frame::{Corrupt, Header, Kind};
use crate::link::Link;
use crate::mux::Channel;
use crate::operation::Operation;
use crate::transfer::negotiation::{Ends, Outcome};
use crate::transfer::{Transfer, extract};

/// Accepted sends from host memory take turns, so that a short one is not stuck behind a long one.
const HOST_QUEUE: usize = 0;
/// Accepted sends from device memory go one by one, because each ties up pinned memory.
const STAGED_QUEUE: usize = 1;

pub struct Outgoing<O> {
    me: usize,
    next_offer: u32,
    /// In the order of their serials.
    unoffered: VecDeque<Transfer<O>>,
    offered: FxHashMap<u32, Transfer<O>>,
    /// The content that went with the offers in `offered`.
    eager_sent: usize,
    /// The offers that the receiver wants the vendor's library to carry. Some may have ended since.
    offloading: Vec<u32>,
    streaming: [VecDeque<Transfer<O>>; 2],
}

impl<O: Operation> Outgoing<O> {
    pub fn new(me: usize) -> Self {
        let (next_offer, unoffered, offered, eager_sent, offloading, streaming) = Default::default();
        Self { me, next_offer, unoffered, offered, eager_sent, offloading, streaming }
    }

    /// Returns the number of the send's offer.
    pub fn push(&mut self, mut send: Transfer<O>) -> u32 {
        let offer = self.next_offer;
        (send.offer, self.next_offer) = (Some(offer), offer.wrapping_add(1));
        self.unoffered.push_back(send);
        offer
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, flushing: &mut Flushing<O>) {
        self.write_offers(channel);
        self.write_content(channel, flushing);
        if !self.offloading.is_empty() {
            self.negotiate(channel, flushing);
        }
    }

    fn write_offers<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        while self.offered.len() < OFFER_LIMIT
            && let Some(send) = self.unoffered.front_mut()
        {
            let (bytes, offer) = (send.bytes, offer_of(send));
            let is_on_device = send.is_staged || send.operation.transfer_offload().is_some();
            let is_eager =
                bytes <= EAGER_MESSAGE_BYTES && self.eager_sent + bytes <= EAGER_TOTAL_BYTES && !is_on_device;
            let Some(room) = channel.room(if is_eager { bytes } else { 0 }) else { return };
            // The send stays in the queue meanwhile, so that it is found if the user's buffer panics.
            send.send(channel, Kind::Offer, offer, if room == bytes { bytes } else { 0 });
            let Some(send) = self.unoffered.pop_front() else { return };
            self.eager_sent += send.done;
            self.offered.insert(offer, send);
            if channel.is_over_budget() {
                return;
            }
        }
    }

    /// Sends one segment from each queue.
    fn write_content<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, flushing: &mut Flushing<O>) {
        for queue in [HOST_QUEUE, STAGED_QUEUE] {
            let Some(send) = self.streaming[queue].front_mut() else { continue };
            let Some(room) = send.ready_bytes().and_then(|len| channel.room(len)) else { continue };
            send.send(channel, Kind::Content, offer_of(send), room);
            if send.done == send.bytes {
                self.streaming[queue].pop_front().into_iter().for_each(|send| flushing.push(send));
            } else if queue == HOST_QUEUE {
                self.streaming[queue].rotate_left(1);
            }
        }
    }

    fn negotiate<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, flushing: &mut Flushing<O>) {
        for offer in std::mem::take(&mut self.offloading) {
            let Some(send) = self.offered.get_mut(&offer) else { continue };
            let ends = Ends { me: self.me, peer: channel.peer(), is_sender: true, offer };
            match send.negotiate(channel, ends) {
                Outcome::Pending => self.offloading.push(offer),
                Outcome::Refused => {}
                Outcome::Carried => {
                    self.offered.remove(&offer).into_iter().for_each(|send| flushing.push(send))
                }
            }
        }
    }

    /// The send whose receiver has begun, or is now beginning, to ask for the vendor's library.
    pub fn negotiating(&mut self, offer: u32) -> Option<&mut Transfer<O>> {
        let send = self.offered.get_mut(&offer).filter(|send| send.done == 0)?;
        if send.negotiation.is_none() {
            (send.negotiation, send.is_matched) = (Some(Box::default()), true);
            self.offloading.push(offer);
        }
        Some(send)
    }

    /// Takes the receiver's answer to an offer.
    pub fn handle_answer(&mut self, answer: &Header, flushing: &mut Flushing<O>) -> Result<(), Corrupt> {
        let Entry::Occupied(mut offered) = self.offered.entry(answer.seq) else { return Ok(()) };
        if let Some(negotiation) = &offered.get().negotiation {
            if !negotiation.is_refused() {
                return Err(Corrupt("an acceptance of a send that is being offloaded"));
            }
            offered.get_mut().negotiation = None;
            offered.get_mut().operation.transfer_offload().into_iter().for_each(|library| library.decline());
        }
        let mut send = offered.remove();
        self.eager_sent -= send.done;
        (send.is_matched, send.stalled_since) = (true, None);
        if answer.flags & Header::REFUSED != 0 {
            let (sender, receiver) = (self.me, send.peer().expect("a send has a destination"));
            let fault =
                Fault::Declined { sender, receiver, send: send.record.signature, receive: answer.signature };
            flushing.push_failed(send, fault);
        } else if send.done == send.bytes {
            flushing.push(send);
        } else {
            self.streaming[if send.is_staged { STAGED_QUEUE } else { HOST_QUEUE }].push_back(send);
        }
        Ok(())
    }

    /// Removes a send of which the peer knows nothing.
    pub fn take_unoffered(&mut self, serial: u64) -> Option<Transfer<O>> {
        let index = self.unoffered.binary_search_by_key(&serial, |send| send.serial).ok()?;
        self.unoffered.remove(index)
    }

    /// Whether an offer has been made, and no receive is known to have matched it.
    pub fn is_unmatched(&self, offer: u32) -> bool {
        self.offered.get(&offer).is_some_and(|send| !send.is_matched)
    }

    /// Ends a send whose offer the peer has forgotten. The peer reads the link until that offer has come out of it.
    pub fn handle_retracted(&mut self, offer: u32, flushing: &mut Flushing<O>) {
        if self.is_unmatched(offer)
            && let Some(mut send) = self.offered.remove(&offer)
        {
            self.eager_sent -= send.done;
            send.is_matched = true;
            flushing.push_failed(send, Fault::Cancelled);
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.unoffered.iter_mut().chain(self.offered.values_mut()).chain(self.streaming.iter_mut().flatten())
    }

    pub fn withdraw(&mut self, is_wanted: &impl Fn(&Transfer<O>) -> bool, withdrawn: &mut Vec<Transfer<O>>) {
        for queue in std::iter::once(&mut self.unoffered).chain(&mut self.streaming) {
            withdrawn.extend(extract(queue, is_wanted));
        }
        for (_, send) in self.offered.extract_if(|_, send| is_wanted(send)) {
            self.eager_sent -= send.done;
            withdrawn.push(send);
        }
    }
}

fn offer_of<O>(send: &Transfer<O>) -> u32 {
    send.offer.expect("a send is numbered when it is queued")
}

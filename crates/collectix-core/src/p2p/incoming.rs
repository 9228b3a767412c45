//! One peer's offers to this rank, from their arrival until a receive has taken their last byte.

use std::collections::VecDeque;

use bytemuck::Zeroable;
use rustc_hash::{FxHashMap, FxHashSet};

use super::peer::Flushing;
use super::{EAGER_MESSAGE_BYTES, EAGER_TOTAL_BYTES, OFFER_LIMIT};
use crate::critical;
use crate::fault::{Fault, fits};
use crate::frame::{Corrupt, Header, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::signature::Signature;
use crate::transfer::negotiation::{Ends, Outcome};
use crate::transfer::{Transfer, TransferId};

/// How many receives into device memory are under way at a time. Each ties up pinned memory.
const STAGED_LIMIT: usize = 4;
/// A receiver tolerates this multiple of the limits. A sender reuses its allowance as soon as a group fails, and
/// the receiver hears of the failure a little later.
const TOLERANCE: usize = 4;

struct Offer<O> {
    /// Its key among the unmatched offers.
    listed: TransferId,
    signature: Signature,
    /// Content that came before a receive could take it.
    eager: Vec<u8>,
    receive: Option<Transfer<O>>,
    state: OfferState,
    /// The vendor's library could carry the send, and neither end has refused that.
    may_offload: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum OfferState {
    Unanswered,
    ToDecline,
    Accepted,
}

/// What comes of a sender's wish to retract an offer.
pub enum Retraction {
    /// A receive has matched the offer, or its group has ended.
    TooLate,
    /// The offer was waiting under this key.
    Dropped(TransferId),
    /// The offer is still in the link, and will be dropped when it is read.
    Unread,
}

pub struct Incoming<O> {
    me: usize,
    offers: FxHashMap<u32, Offer<O>>,
    /// Offers arrive in the order of their numbers, and none from this one on has been read.
    first_unread: u32,
    /// The unread offers that have been retracted.
    retracted: FxHashSet<u32>,
    /// The content that the offers hold.
    eager_held: usize,
    /// How many of the offers have no receive.
    unmatched: usize,
    to_answer: VecDeque<u32>,
    /// The offers that were accepted into device memory. Some may have ended since.
    staged: Vec<u32>,
}

impl<O: Operation> Incoming<O> {
    pub fn new(me: usize) -> Self {
        let (offers, first_unread, retracted, eager_held, unmatched, to_answer, staged) = Default::default();
        Self { me, offers, first_unread, retracted, eager_held, unmatched, to_answer, staged }
    }

    /// Notes that a piece of an offer is being read. Returns whether that is its first, and it has not been retracted.
    pub fn is_new(&mut self, offer: u32) -> bool {
        let is_first_piece = self.is_unread(offer) && !self.offers.contains_key(&offer);
        if is_first_piece {
            self.first_unread = offer.wrapping_add(1);
        }
        is_first_piece && (self.retracted.is_empty() || !self.retracted.remove(&offer))
    }

    fn is_unread(&self, offer: u32) -> bool {
        offer.wrapping_sub(self.first_unread).cast_signed() >= 0
    }

    pub fn insert(&mut self, header: &Header, listed: TransferId) -> Result<(), Corrupt> {
        if self.unmatched >= TOLERANCE * OFFER_LIMIT {
            return Err(Corrupt("too many unmatched messages"));
        }
        self.unmatched += 1;
        let may_offload = header.flags & Header::ASSENTS != 0 && header.len == 0;
        let (signature, state) = (header.signature, OfferState::Unanswered);
        self.offers.insert(
            header.seq,
            Offer { listed, signature, eager: Vec::new(), receive: None, state, may_offload },
        );
        Ok(())
    }

    /// Drops an offer that has no receive.
    pub fn drop_offer(&mut self, id: u32) {
        if let Some(offer) = self.offers.remove(&id) {
            self.eager_held -= offer.eager.len();
            self.unmatched -= 1;
        }
    }

    pub fn retract(&mut self, id: u32) -> Retraction {
        match self.offers.get(&id) {
            Some(&Offer { listed, receive: None, .. }) => {
                self.drop_offer(id);
                Retraction::Dropped(listed)
            }
            None if self.is_unread(id) && self.retracted.len() < TOLERANCE * OFFER_LIMIT => {
                self.retracted.insert(id);
                Retraction::Unread
            }
            _ => Retraction::TooLate,
        }
    }

    /// Whether the link still holds an offer that has been retracted.
    pub fn awaits_retracted(&self) -> bool {
        !self.retracted.is_empty()
    }

    /// Joins a receive to an offer. If the two are a mismatch, returns the sender's signature.
    pub fn pair(&mut self, id: u32, mut receive: Transfer<O>) -> Result<(), Signature> {
        let offer = self.offers.get_mut(&id).expect("match queues name only offers that are held");
        self.unmatched -= 1;
        (receive.is_matched, receive.stalled_since) = (true, None);
        let (theirs, ours) = (offer.signature, receive.record.signature);
        let receive = offer.receive.insert(receive);
        if offer.eager.len() > theirs.bytes() {
            return Err(theirs);
        }
        // An inbox has no steps that could get out of line with the sender's, so it passes over a placeholder.
        let is_passed_over = theirs.is_placeholder() && ours.is_message_with(Signature::INBOX);
        if ours.is_message_with(Signature::ANY_LENGTH) && !theirs.is_placeholder() {
            if !(fits(theirs, ours) && receive.operation.reserve(theirs.bytes())) {
                offer.state = OfferState::ToDecline;
            }
        } else if !receive.leniency.accepts(ours, theirs) && !is_passed_over {
            if !receive.is_abandoned {
                return Err(theirs);
            }
            receive.discard();
            offer.may_offload = false;
        }
        receive.bytes = theirs.bytes();
        self.to_answer.push_back(id);
        Ok(())
    }

    /// Receives into device memory keep their order. The others may pass them while they wait.
    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, flushing: &mut Flushing<O>) {
        let mut waiting = 0;
        while let Some(&id) = self.to_answer.get(waiting).filter(|_| channel.room(0).is_some()) {
            let receive = self.offers.get(&id).and_then(|offer| offer.receive.as_ref());
            let must_wait = receive.is_some_and(|receive| receive.is_staged)
                && !(waiting == 0 && self.may_stage_another(flushing));
            if must_wait || !self.answer(channel, id, flushing) {
                waiting += 1;
                continue;
            }
            self.to_answer.remove(waiting);
            if channel.is_over_budget() {
                return;
            }
        }
    }

    /// Returns false if the receive's memory is not ready, or the link has no room.
    fn answer<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        id: u32,
        flushing: &mut Flushing<O>,
    ) -> bool {
        let Some(Offer { signature, eager, receive: Some(receive), state, may_offload, .. }) =
            self.offers.get_mut(&id)
        else {
            return true;
        };
        let (group, ours) = (receive.record.group, receive.record.signature);
        if *state == OfferState::ToDecline {
            let fault = Fault::Declined {
                sender: channel.peer(),
                receiver: self.me,
                send: *signature,
                receive: ours,
            };
            receive.mark = channel
                .send(Header { flags: Header::REFUSED, ..Header::new(Kind::Accept, group, id, ours) }, &[]);
            self.take_receive(id)
                .into_iter()
                .for_each(|receive| flushing.push_failed(receive, fault.clone()));
            return true;
        }
        if *may_offload && eager.is_empty() {
            match receive
                .negotiate(channel, Ends { me: self.me, peer: channel.peer(), is_sender: false, offer: id })
            {
                Outcome::Pending => return false,
                Outcome::Refused => *may_offload = false,
                Outcome::Carried => {
                    self.take_receive(id).into_iter().for_each(|receive| flushing.push(receive));
                    return true;
                }
            }
        }
        if receive.ready_bytes().is_none() || channel.room(0).is_none() {
            return false;
        }
        self.staged.extend(receive.is_staged.then_some(id));
        self.eager_held -= eager.len();
        channel.add_work(eager.len());
        receive.receive_eager(&std::mem::take(eager));
        receive.mark = channel.send(Header::new(Kind::Accept, group, id, Signature::zeroed()), &[]);
        *state = OfferState::Accepted;
        self.close_if_complete(id, flushing);
        true
    }

    fn may_stage_another(&mut self, flushing: &Flushing<O>) -> bool {
        self.staged.retain(|id| self.offers.contains_key(id));
        self.staged.len() + flushing.staged() < STAGED_LIMIT
    }

    /// Consumes what has arrived of an offer or of content. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
        flushing: &mut Flushing<O>,
    ) -> Result<bool, Corrupt> {
        let id = arrival.header.seq;
        match self.offers.get_mut(&id) {
            Some(Offer { receive: Some(receive), state: OfferState::Accepted, .. }) => {
                if arrival.remaining > receive.bytes - receive.done {
                    return Err(Corrupt("more than it offered"));
                }
                let moved = receive.receive(channel, arrival);
                self.close_if_complete(id, flushing);
                Ok(moved)
            }
            Some(Offer { receive: Some(Transfer { negotiation: Some(_), .. }), .. }) => {
                Err(Corrupt("content of a send that is being offloaded"))
            }
            Some(Offer { eager, signature, receive, .. }) => {
                let payload = channel.payload();
                let len = payload.len();
                if self.eager_held + len > TOLERANCE * EAGER_TOTAL_BYTES
                    || eager.len() + len > EAGER_MESSAGE_BYTES
                {
                    return Err(Corrupt("too much unmatched content"));
                }
                if receive.is_some() && eager.len() + len > signature.bytes() {
                    return Err(Corrupt("more than it offered"));
                }
                self.eager_held += len;
                eager.extend_from_slice(payload);
                critical::charge(len);
                Ok(channel.consume(arrival, len))
            }
            // The message has been retracted or declined, or its receive or its group has ended.
            None => Ok(channel.discard(arrival)),
        }
    }

    pub fn receive(&mut self, id: u32) -> Option<&mut Transfer<O>> {
        self.offers.get_mut(&id)?.receive.as_mut()
    }

    fn close_if_complete(&mut self, id: u32, flushing: &mut Flushing<O>) {
        if let Some(Offer { receive: Some(receive), state: OfferState::Accepted, .. }) = self.offers.get(&id)
            && receive.done == receive.bytes
            && let Some(receive) = self.take_receive(id)
        {
            flushing.push(receive);
        }
    }

    /// Drops an offer that has been matched.
    fn take_receive(&mut self, id: u32) -> Option<Transfer<O>> {
        let offer = self.offers.remove(&id)?;
        self.eager_held -= offer.eager.len();
        offer.receive
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.offers.values_mut().filter_map(|offer| offer.receive.as_mut())
    }

    pub fn withdraw(&mut self, is_wanted: &impl Fn(&Transfer<O>) -> bool, withdrawn: &mut Vec<Transfer<O>>) {
        for (_, offer) in self.offers.extract_if(|_, offer| offer.receive.as_ref().is_some_and(is_wanted)) {
            self.eager_held -= offer.eager.len();
            withdrawn.extend(offer.receive);
        }
    }
}

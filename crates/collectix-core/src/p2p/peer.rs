//! The messages between this rank and one peer: offers, acceptances and content, in both directions.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;

use crate::critical;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::signature::Signature;
use crate::transfer::negotiation::{Ends, Outcome};
use crate::transfer::{Transfer, extract};

/// Content up to this size travels with its offer.
const EAGER_MESSAGE_BYTES: usize = 16 << 10;
/// How much eager content may be unmatched.
const EAGER_TOTAL_BYTES: usize = 1 << 20;
/// How many offers may be unmatched. Later sends wait for their turn.
const OFFER_LIMIT: usize = 1 << 16;
/// How many receives into device memory are under way at a time. Each ties up pinned memory.
const STAGED_LIMIT: usize = 4;
/// A receiver tolerates this multiple of the limits. A sender reuses its allowance as soon as a group fails, and
/// the receiver hears of the failure a little later.
const TOLERANCE: usize = 4;

/// Accepted sends from host memory take turns, so that a short one is not stuck behind a long one.
const HOST_LANE: usize = 0;
/// Accepted sends from device memory go one by one, because each ties up pinned memory.
const STAGED_LANE: usize = 1;

/// An offer from the peer.
struct IncomingOffer<O> {
    group: GroupId,
    signature: Signature,
    /// Content that came before a receive could take it.
    eager: Vec<u8>,
    receive: Option<Transfer<O>>,
    is_accepted: bool,
    /// The vendor's library could carry the send, and neither end has refused that.
    may_offload: bool,
}

pub struct PeerQueues<O> {
    me: usize,
    next_id: u32,
    unoffered: VecDeque<Transfer<O>>,
    offered: FxHashMap<u32, Transfer<O>>,
    /// The content that went with the offers in `offered`.
    eager_sent: usize,
    /// The offers that the receiver wants the vendor's library to carry. Some may have ended since.
    offloading: Vec<u32>,
    streaming: [VecDeque<(u32, Transfer<O>)>; 2],

    incoming: FxHashMap<u32, IncomingOffer<O>>,
    /// The content that the offers in `incoming` hold.
    eager_held: usize,
    /// How many of those offers have no receive.
    unmatched: usize,
    to_accept: VecDeque<u32>,
    /// The offers that were accepted into device memory. Some may have ended since.
    staged: Vec<u32>,

    /// Transfers that end once the link has flushed up to their mark, and their last tile is on its device.
    flushing: VecDeque<Transfer<O>>,
}

impl<O: Operation> PeerQueues<O> {
    pub fn new(me: usize) -> Self {
        Self {
            me,
            offloading: Vec::new(),
            next_id: 0,
            unoffered: VecDeque::new(),
            offered: FxHashMap::default(),
            eager_sent: 0,
            streaming: Default::default(),
            incoming: FxHashMap::default(),
            eager_held: 0,
            unmatched: 0,
            to_accept: VecDeque::new(),
            staged: Vec::new(),
            flushing: VecDeque::new(),
        }
    }

    pub fn push_send(&mut self, send: Transfer<O>) {
        self.unoffered.push_back(send);
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        self.write_acceptances(channel);
        self.write_offers(channel);
        self.write_content(channel);
        if !self.offloading.is_empty() {
            self.negotiate_sends(channel);
        }
    }

    fn negotiate_sends<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        for offer in std::mem::take(&mut self.offloading) {
            let Some(send) = self.offered.get_mut(&offer) else { continue };
            match send.negotiate(channel, Ends { me: self.me, peer: channel.peer(), is_sender: true, offer })
            {
                Outcome::Pending => self.offloading.push(offer),
                Outcome::Refused => {}
                Outcome::Carried => self.flushing.extend(self.offered.remove(&offer)),
            }
        }
    }

    /// Receives into device memory keep their order. The others may pass them while they wait.
    fn write_acceptances<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        let mut waiting = 0;
        while let Some(&id) = self.to_accept.get(waiting).filter(|_| channel.room(0).is_some()) {
            if !self.accept(channel, id, waiting == 0) {
                waiting += 1;
                continue;
            }
            self.to_accept.remove(waiting);
            if channel.is_over_budget() {
                return;
            }
        }
    }

    /// Returns false if the receive's memory is not ready, or the link has no room.
    fn accept<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, id: u32, is_first: bool) -> bool {
        let receive = self.incoming.get(&id).and_then(|offer| offer.receive.as_ref());
        if receive.is_some_and(|receive| receive.is_staged) && !(is_first && self.may_stage_another()) {
            return false;
        }
        let Some(IncomingOffer { group, eager, receive: Some(receive), is_accepted, may_offload, .. }) =
            self.incoming.get_mut(&id)
        else {
            return true;
        };
        if *may_offload && eager.is_empty() {
            match receive
                .negotiate(channel, Ends { me: self.me, peer: channel.peer(), is_sender: false, offer: id })
            {
                Outcome::Pending => return false,
                Outcome::Refused => *may_offload = false,
                Outcome::Carried => {
                    self.flushing.extend(self.incoming.remove(&id).and_then(|offer| offer.receive));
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
        receive.mark = channel.send(Header::new(Kind::Accept, *group, id, Signature::zeroed()), &[]);
        *is_accepted = true;
        self.close_if_complete(id);
        true
    }

    fn may_stage_another(&mut self) -> bool {
        self.staged.retain(|id| self.incoming.contains_key(id));
        self.staged.len() + self.flushing.iter().filter(|transfer| transfer.is_staged).count() < STAGED_LIMIT
    }

    fn write_offers<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        while self.offered.len() < OFFER_LIMIT
            && let Some(send) = self.unoffered.front_mut()
        {
            let (bytes, is_on_device) =
                (send.bytes, send.is_staged || send.operation.transfer_offload().is_some());
            let is_eager =
                bytes <= EAGER_MESSAGE_BYTES && self.eager_sent + bytes <= EAGER_TOTAL_BYTES && !is_on_device;
            let Some(room) = channel.room(if is_eager { bytes } else { 0 }) else { return };
            // The send stays in the queue meanwhile, so that it is found if the user's buffer panics.
            self.unoffered[0].send(channel, Kind::Offer, self.next_id, if room == bytes { bytes } else { 0 });
            let Some(send) = self.unoffered.pop_front() else { return };
            self.eager_sent += send.done;
            self.offered.insert(self.next_id, send);
            self.next_id = self.next_id.wrapping_add(1);
            if channel.is_over_budget() {
                return;
            }
        }
    }

    /// Sends one segment in each lane.
    fn write_content<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        for lane in [HOST_LANE, STAGED_LANE] {
            let Some((id, send)) = self.streaming[lane].front_mut() else { continue };
            let Some(room) = send.ready_bytes().and_then(|len| channel.room(len)) else { continue };
            send.send(channel, Kind::Content, *id, room);
            if send.done == send.bytes {
                self.streaming[lane].pop_front().into_iter().for_each(|(_, send)| self.await_flush(send));
            } else if lane == HOST_LANE {
                self.streaming[lane].rotate_left(1);
            }
        }
    }

    /// Takes a transfer whose bytes are all done, and lets its last tile go.
    fn await_flush(&mut self, mut transfer: Transfer<O>) {
        transfer.ready_bytes();
        self.flushing.push_back(transfer);
    }

    /// Returns whether the offer is new.
    pub fn insert_offer(
        &mut self,
        &Header { group, signature, seq: id, flags, len, .. }: &Header,
    ) -> Result<bool, Corrupt> {
        if self.incoming.contains_key(&id) {
            return Ok(false);
        }
        if self.unmatched >= TOLERANCE * OFFER_LIMIT {
            return Err(Corrupt("too many unmatched messages"));
        }
        self.unmatched += 1;
        let may_offload = flags & Header::ASSENTS != 0 && len == 0;
        let offer = IncomingOffer {
            group,
            signature,
            eager: Vec::new(),
            receive: None,
            is_accepted: false,
            may_offload,
        };
        self.incoming.insert(id, offer);
        Ok(true)
    }

    /// Drops an offer that has no receive.
    pub fn drop_offer(&mut self, id: u32) {
        if let Some(offer) = self.incoming.remove(&id) {
            self.eager_held -= offer.eager.len();
            self.unmatched -= 1;
        }
    }

    /// Joins a receive to an offer. If it cannot take the message, returns the sender's signature.
    pub fn pair(&mut self, id: u32, mut receive: Transfer<O>) -> Result<(), Signature> {
        let offer = self.incoming.get_mut(&id).expect("match queues name only offers that are held");
        self.unmatched -= 1;
        (receive.is_matched, receive.stalled_since) = (true, None);
        let (theirs, ours) = (offer.signature, receive.record.signature);
        let receive = offer.receive.insert(receive);
        if !receive.leniency.accepts(ours, theirs) || offer.eager.len() > theirs.bytes() {
            return Err(theirs);
        }
        receive.bytes = theirs.bytes();
        self.to_accept.push_back(id);
        Ok(())
    }

    /// Consumes what has arrived of the head frame. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let id = arrival.header.seq;
        if arrival.header.kind == Kind::Accept as u8 {
            self.handle_acceptance(id)?;
            return Ok(channel.discard(arrival));
        }
        if arrival.header.kind == Kind::Offload as u8 {
            return self.read_negotiation(channel, arrival);
        }
        match self.incoming.get_mut(&id) {
            Some(IncomingOffer { receive: Some(receive), is_accepted: true, .. }) => {
                if arrival.remaining > receive.bytes - receive.done {
                    return Err(Corrupt("more than it offered"));
                }
                let moved = receive.receive(channel, arrival);
                self.close_if_complete(id);
                Ok(moved)
            }
            Some(IncomingOffer { receive: Some(Transfer { negotiation: Some(_), .. }), .. }) => {
                Err(Corrupt("content of a send that is being offloaded"))
            }
            Some(IncomingOffer { eager, .. }) => {
                let payload = channel.payload();
                let len = payload.len();
                if self.eager_held + len > TOLERANCE * EAGER_TOTAL_BYTES
                    || eager.len() + len > EAGER_MESSAGE_BYTES
                {
                    return Err(Corrupt("too much unmatched content"));
                }
                self.eager_held += len;
                eager.extend_from_slice(payload);
                critical::charge(len);
                Ok(channel.consume(arrival, len))
            }
            // The message's group has ended.
            None => Ok(channel.discard(arrival)),
        }
    }

    #[cold]
    fn read_negotiation<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let id = arrival.header.seq;
        let is_sender = arrival.header.flags & Header::TO_SENDER != 0;
        let mut transfer = match is_sender {
            true => self.offered.get_mut(&id).filter(|send| send.done == 0),
            false => self.incoming.get_mut(&id).and_then(|offer| offer.receive.as_mut()),
        };
        if let Some(send) = transfer.as_mut().filter(|send| is_sender && send.negotiation.is_none()) {
            (send.negotiation, send.is_matched) = (Some(Box::default()), true);
            self.offloading.push(id);
        }
        match transfer {
            Some(Transfer { negotiation: Some(negotiation), .. }) => negotiation.read(channel, arrival),
            // The message's group has ended.
            _ => Ok(channel.discard(arrival)),
        }
    }

    fn handle_acceptance(&mut self, id: u32) -> Result<(), Corrupt> {
        let Entry::Occupied(mut offered) = self.offered.entry(id) else { return Ok(()) };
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
        if send.done == send.bytes {
            self.flushing.push_back(send);
        } else {
            self.streaming[if send.is_staged { STAGED_LANE } else { HOST_LANE }].push_back((id, send));
        }
        Ok(())
    }

    fn close_if_complete(&mut self, id: u32) {
        if let Some(IncomingOffer { receive: Some(receive), is_accepted: true, .. }) = self.incoming.get(&id)
            && receive.done == receive.bytes
            && let Some(receive) = self.incoming.remove(&id).and_then(|offer| offer.receive)
        {
            self.await_flush(receive);
        }
    }

    pub fn pop_flushed<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) -> Option<Transfer<O>> {
        let index = self.flushing.iter_mut().position(|transfer| transfer.ready_bytes().is_some())?;
        channel.has_flushed(self.flushing[index].mark).then(|| self.flushing.remove(index))?
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        let unaccepted = self.unoffered.iter_mut().chain(self.offered.values_mut());
        let streaming = self.streaming.iter_mut().flatten().map(|(_, send)| send);
        let receiving = self.incoming.values_mut().filter_map(|offer| offer.receive.as_mut());
        unaccepted.chain(streaming).chain(&mut self.flushing).chain(receiving)
    }

    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        let belongs = |transfer: &Transfer<O>| transfer.record.group == group;
        withdrawn.extend(extract(&mut self.unoffered, belongs));
        for lane in &mut self.streaming {
            withdrawn.extend(extract(lane, |(_, send)| belongs(send)).into_iter().map(|(_, send)| send));
        }
        withdrawn.extend(extract(&mut self.flushing, belongs));
        for (_, send) in self.offered.extract_if(|_, send| belongs(send)) {
            self.eager_sent -= send.done;
            withdrawn.push(send);
        }
        for (_, offer) in self.incoming.extract_if(|_, offer| offer.group == group) {
            self.eager_held -= offer.eager.len();
            withdrawn.extend(offer.receive);
        }
    }
}

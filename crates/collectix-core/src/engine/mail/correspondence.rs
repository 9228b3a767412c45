//! The mail between this rank and one peer: offers, acceptances and content, in both directions.

use std::collections::{VecDeque, vec_deque};

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;

use super::Pending;
use crate::engine::wire::Port;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::operation::Operation;
use crate::signature::Signature;

/// Content up to this size travels with its offer.
const EAGER_MESSAGE_BYTES: usize = 16 << 10;
/// How much such content may be unmatched.
const EAGER_TOTAL_BYTES: usize = 1 << 20;
/// How many offers may be unmatched. Later sends wait for their turn.
const OFFER_LIMIT: usize = 1 << 16;
/// How many receives into staged memory are under way at a time. Each ties up host memory.
const STAGED_LIMIT: usize = 4;
/// A sender reuses its allowance as soon as a group fails, which its peer hears of a little later.
const LENIENCE: usize = 4;

// Accepted sends stream in two lanes. Those in host memory take turns, so that a short one is not stuck
// behind a long one. Staged ones go one by one, since each ties up windows.
const IN_TURN: usize = 0;
const IN_ORDER: usize = 1;

/// An offer that has come in.
struct Offer<M> {
    group: GroupId,
    signature: Signature,
    /// Content that came before a receive could take it.
    early: Vec<u8>,
    receive: Option<Pending<M>>,
    is_accepted: bool,
}

pub(super) struct Correspondence<M> {
    next_id: u32,
    unoffered: VecDeque<Pending<M>>,
    offered: FxHashMap<u32, Pending<M>>,
    /// The content that went with those offers.
    eager_bytes: usize,
    streaming: [VecDeque<(u32, Pending<M>)>; 2],

    offers: FxHashMap<u32, Offer<M>>,
    /// The content that came with those offers and has no receive.
    early_bytes: usize,
    unmatched: usize,
    to_accept: VecDeque<u32>,

    staged: Vec<u32>,

    /// Letters that end once the link has flushed up to their mark, and their memory is in place.
    flushing: VecDeque<Pending<M>>,
}

impl<M> Default for Correspondence<M> {
    fn default() -> Self {
        let (unoffered, offered, streaming, offers, to_accept, flushing) = Default::default();
        let (next_id, eager_bytes, early_bytes, unmatched) = Default::default();
        Self {
            next_id,
            unoffered,
            offered,
            eager_bytes,
            streaming,
            offers,
            early_bytes,
            unmatched,
            to_accept,
            staged: Vec::new(),
            flushing,
        }
    }
}

impl<M: Operation> Correspondence<M> {
    pub fn send(&mut self, pending: Pending<M>) {
        self.unoffered.push_back(pending);
    }

    /// Sends acceptances, then offers, then one segment of content.
    pub fn write<L: Link + ?Sized>(&mut self, port: &mut Port<L>) {
        // Letters in staged memory keep their order, and the others may pass them while they wait.
        let mut waiting = 0;
        while let Some(&id) = self.to_accept.get(waiting).filter(|_| port.room(0).is_some()) {
            if self.accept(port, id, waiting == 0) {
                self.to_accept.remove(waiting);
            } else {
                waiting += 1;
            }
        }
        while self.offered.len() < OFFER_LIMIT
            && let Some(&Pending { bytes, is_staged, .. }) = self.unoffered.front()
        {
            let is_short =
                bytes <= EAGER_MESSAGE_BYTES && self.eager_bytes + bytes <= EAGER_TOTAL_BYTES && !is_staged;
            let Some(room) = port.room(if is_short { bytes } else { 0 }) else { break };
            // It stays in the queue meanwhile, to be found if the user's buffer panics.
            self.unoffered[0].emit(port, Kind::Offer, self.next_id, if room == bytes { bytes } else { 0 });
            let Some(pending) = self.unoffered.pop_front() else { return };
            self.eager_bytes += pending.done;
            self.offered.insert(self.next_id, pending);
            self.next_id = self.next_id.wrapping_add(1);
        }
        for lane in [IN_TURN, IN_ORDER] {
            let Some((id, pending)) = self.streaming[lane].front_mut() else { continue };
            let Some(room) = pending.reach().and_then(|len| port.room(len)) else { continue };
            pending.emit(port, Kind::Content, *id, room);
            if pending.done == pending.bytes {
                self.streaming[lane].pop_front().into_iter().for_each(|(_, pending)| self.flush(pending));
            } else if lane == IN_TURN {
                self.streaming[lane].rotate_left(1);
            }
        }
    }

    /// There must be room in the link. Returns false if the receive's memory is not ready.
    fn accept<L: Link + ?Sized>(&mut self, port: &mut Port<L>, id: u32, is_first: bool) -> bool {
        let is_staged = |receive: &Pending<M>| receive.is_staged;
        if self.offers.get(&id).and_then(|offer| offer.receive.as_ref()).is_some_and(is_staged) {
            self.staged.retain(|id| self.offers.contains_key(id));
            if !is_first
                || self.staged.len() + self.flushing.iter().filter(|letter| is_staged(letter)).count()
                    >= STAGED_LIMIT
            {
                return false;
            }
        }
        let Some(Offer { group, early, receive: Some(receive), is_accepted, .. }) = self.offers.get_mut(&id)
        else {
            return true;
        };
        if receive.reach().is_none() {
            return false;
        }
        self.staged.extend(is_staged(receive).then_some(id));
        self.early_bytes -= early.len();
        receive.take_early(&std::mem::take(early));
        receive.mark = port.send(Header::new(Kind::Accept, *group, id, Signature::zeroed()), &[]);
        *is_accepted = true;
        self.close_if_complete(id);
        true
    }

    /// Takes a letter whose bytes are all done, and lets its last tile go.
    fn flush(&mut self, mut pending: Pending<M>) {
        pending.reach();
        self.flushing.push_back(pending);
    }

    pub fn on_accepted(&mut self, id: u32) {
        let Some(mut pending) = self.offered.remove(&id) else { return };
        self.eager_bytes -= pending.done;
        (pending.matched, pending.stalled_since) = (true, None);
        if pending.done == pending.bytes {
            self.flushing.push_back(pending);
        } else {
            self.streaming[if pending.is_staged { IN_ORDER } else { IN_TURN }].push_back((id, pending));
        }
    }

    pub fn holds_offer(&self, id: u32) -> bool {
        self.offers.contains_key(&id)
    }

    pub fn on_offer(&mut self, Arrival { header, .. }: &Arrival) -> Result<(), Corrupt> {
        if self.unmatched >= LENIENCE * OFFER_LIMIT {
            return Err(Corrupt("too many unmatched messages"));
        }
        self.unmatched += 1;
        let Header { group, signature, seq: id, .. } = *header;
        self.offers
            .insert(id, Offer { group, signature, early: Vec::new(), receive: None, is_accepted: false });
        Ok(())
    }

    /// Joins a receive to a held offer. If their types or counts differ, returns the sender's.
    pub fn pair(&mut self, id: u32, mut receive: Pending<M>) -> Result<(), Signature> {
        let offer = self.offers.get_mut(&id).expect("pigeonholes name only offers that are held");
        self.unmatched -= 1;
        (receive.matched, receive.stalled_since) = (true, None);
        let (theirs, ours) = (offer.signature, receive.letter.record.signature);
        let receive = offer.receive.insert(receive);
        if !fits(theirs, ours) || offer.early.len() > receive.bytes {
            return Err(theirs);
        }
        self.to_accept.push_back(id);
        Ok(())
    }

    /// Consumes what has arrived of the head frame. Returns whether that was any progress.
    pub fn take_content<L: Link + ?Sized>(
        &mut self,
        port: &mut Port<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let id = arrival.header.seq;
        let offer = self.offers.get_mut(&id).filter(|_| arrival.header.kind != Kind::Accept as u8);
        let kept = match offer {
            Some(Offer { receive: Some(receive), is_accepted: true, .. }) => {
                if arrival.remaining > receive.bytes - receive.done {
                    return Err(Corrupt("more than it offered"));
                }
                let moved = receive.take(port, arrival);
                self.close_if_complete(id);
                return Ok(moved);
            }
            Some(Offer { early, .. }) => Some(early),
            // Of a group that has ended.
            None => None,
        };
        let payload = port.payload();
        let len = payload.len();
        if let Some(early) = kept {
            if self.early_bytes + len > LENIENCE * EAGER_TOTAL_BYTES
                || early.len() + len > EAGER_MESSAGE_BYTES
            {
                return Err(Corrupt("too much unmatched content"));
            }
            self.early_bytes += len;
            early.extend_from_slice(payload);
        }
        Ok(port.consume(arrival, len))
    }

    pub fn pop_flushed<L: Link + ?Sized>(&mut self, port: &mut Port<L>) -> Option<Pending<M>> {
        let index = self.flushing.iter_mut().position(|pending| pending.reach().is_some())?;
        port.has_flushed(self.flushing[index].mark).then(|| self.flushing.remove(index))?
    }

    pub fn pending(&mut self) -> impl Iterator<Item = &mut Pending<M>> {
        let streaming = self.streaming.iter_mut().flatten().map(|(_, pending)| pending);
        let receiving = self.offers.values_mut().filter_map(|offer| offer.receive.as_mut());
        self.unoffered
            .iter_mut()
            .chain(self.offered.values_mut())
            .chain(streaming)
            .chain(&mut self.flushing)
            .chain(receiving)
    }

    /// Removes all of a group's mail, and adds its letters to `withdrawn`.
    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Pending<M>>) {
        let belongs = |pending: &Pending<M>| pending.letter.record.group == group;
        withdrawn.extend(extract(&mut self.unoffered, belongs));
        for lane in &mut self.streaming {
            withdrawn.extend(extract(lane, |(_, p)| belongs(p)).map(|(_, pending)| pending));
        }
        withdrawn.extend(extract(&mut self.flushing, belongs));
        for (_, pending) in self.offered.extract_if(|_, pending| belongs(pending)) {
            self.eager_bytes -= pending.done;
            withdrawn.push(pending);
        }
        for (_, offer) in self.offers.extract_if(|_, offer| offer.group == group) {
            self.early_bytes -= offer.early.len();
            self.unmatched -= usize::from(offer.receive.is_none());
            withdrawn.extend(offer.receive);
        }
    }

    fn close_if_complete(&mut self, id: u32) {
        if let Some(Offer { receive: Some(receive), is_accepted: true, .. }) = self.offers.get(&id)
            && receive.done == receive.bytes
        {
            self.offers
                .remove(&id)
                .and_then(|offer| offer.receive)
                .into_iter()
                .for_each(|receive| self.flush(receive));
        }
    }
}

fn fits(send: Signature, receive: Signature) -> bool {
    (send.dtype, send.count) == (receive.dtype, receive.count)
}

pub(super) fn extract<T>(queue: &mut VecDeque<T>, wanted: impl FnMut(&T) -> bool) -> vec_deque::IntoIter<T> {
    let (extracted, kept): (VecDeque<T>, VecDeque<T>) = queue.drain(..).partition(wanted);
    *queue = kept;
    extracted.into_iter()
}

//! The messages between this rank and one peer, in both directions.

use std::collections::VecDeque;

use super::incoming::Incoming;
use super::outgoing::Outgoing;
use crate::fault::Fault;
use crate::frame::{Corrupt, Header, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::transfer::{Transfer, extract};

pub struct PeerQueues<O> {
    pub outgoing: Outgoing<O>,
    pub incoming: Incoming<O>,
    pub flushing: Flushing<O>,
    /// The link is being read only to get retracted offers out of it.
    pub is_draining: bool,
}

/// Transfers that end once the link has flushed up to their mark, and their last tile is on its device.
pub struct Flushing<O>(VecDeque<Transfer<O>>);

impl<O: Operation> PeerQueues<O> {
    pub fn new(me: usize) -> Self {
        let flushing = Flushing(VecDeque::new());
        Self { outgoing: Outgoing::new(me), incoming: Incoming::new(me), flushing, is_draining: false }
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        self.incoming.write(channel, &mut self.flushing);
        self.outgoing.write(channel, &mut self.flushing);
    }

    /// Consumes what has arrived of the head frame. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let Header { kind, flags, seq: offer, .. } = arrival.header;
        if kind == Kind::Accept as u8 {
            self.outgoing.handle_answer(&arrival.header, &mut self.flushing)?;
            return Ok(channel.discard(arrival));
        }
        if kind != Kind::Offload as u8 {
            return self.incoming.read(channel, arrival, &mut self.flushing);
        }
        let is_sender = flags & Header::TO_SENDER != 0;
        match if is_sender { self.outgoing.negotiating(offer) } else { self.incoming.receive(offer) } {
            Some(Transfer { negotiation: Some(negotiation), .. }) => negotiation.read(channel, arrival),
            // The message's group has ended.
            _ => Ok(channel.discard(arrival)),
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.outgoing.transfers().chain(&mut self.flushing.0).chain(self.incoming.transfers())
    }

    pub fn withdraw(&mut self, is_wanted: &impl Fn(&Transfer<O>) -> bool, withdrawn: &mut Vec<Transfer<O>>) {
        self.outgoing.withdraw(is_wanted, withdrawn);
        withdrawn.extend(extract(&mut self.flushing.0, is_wanted));
        self.incoming.withdraw(is_wanted, withdrawn);
    }
}

impl<O: Operation> Flushing<O> {
    /// Takes a transfer whose bytes are all done, and lets its last tile go.
    pub fn push(&mut self, mut transfer: Transfer<O>) {
        transfer.ready_bytes();
        self.0.push_back(transfer);
    }

    /// Takes a transfer that is to fail alone.
    pub fn push_failed(&mut self, transfer: Transfer<O>, fault: Fault) {
        self.0.push_back(Transfer { fault: Some(Box::new(fault)), ..transfer });
    }

    pub fn pop<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) -> Option<Transfer<O>> {
        let index = self.0.iter_mut().position(|transfer| transfer.ready_bytes().is_some())?;
        channel.has_flushed(self.0[index].mark).then(|| self.0.remove(index))?
    }

    /// How many of the transfers are staged through pinned memory.
    pub fn staged(&self) -> usize {
        self.0.iter().filter(|transfer| transfer.is_staged).count()
    }
}

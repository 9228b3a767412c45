//! The link between ranks of one process: the shared-memory ring, on the heap.
//!
//! Both ends are made at once, so there is no handshake and no [`Connector`](super::connector::Connector).

use std::sync::Arc;

use actix::{Message, Recipient};
use collectix_core::control::ControlMessage;

use super::shm::{Region, Ring, RingLayout, RingLink, Side};
use super::{ControlChannel, TransportEvent};
use crate::telemetry::LinkMeters;

/// What one rank's control channel sends to the transport that serves all the ranks of the process.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct LocalPacket {
    pub from: usize,
    pub to: usize,
    /// Absent for a goodbye.
    pub message: Option<ControlMessage>,
}

/// A rank, and its Scheduler.
pub(crate) type LocalRank = (usize, Recipient<TransportEvent>);

/// Connects two of the process's `size` ranks. Returns the event that gives each of them its end.
pub(crate) fn pair(
    ranks: [LocalRank; 2],
    size: usize,
    transport: &Recipient<LocalPacket>,
) -> [TransportEvent; 2] {
    let layout = RingLayout::among(size);
    let region = Region::private(layout.bytes());
    [(0, Side::Dialler), (1, Side::Acceptor)].map(|(end, side)| {
        let (rank, (peer, scheduler)) = (ranks[end].0, ranks[1 - end].clone());
        let control = LocalChannel { rank, peer, scheduler, transport: Some(transport.clone()) };
        connect(Ring::new(region.clone(), layout, side), control)
    })
}

/// Returns the event that connects a rank to itself, for the messages that it sends to itself.
pub(crate) fn loopback(rank: usize, scheduler: Recipient<TransportEvent>) -> TransportEvent {
    let layout = RingLayout::among(usize::MAX / 4);
    let ring = Ring::new(Region::private(layout.bytes()), layout, Side::Both);
    connect(ring, LocalChannel { rank, peer: rank, scheduler, transport: None })
}

fn connect(ring: Ring<Region>, control: LocalChannel) -> TransportEvent {
    let (peer, meters) = (control.peer, LinkMeters::open("local", control.rank, control.peer));
    let control = Arc::new(control);
    let link = Box::new(RingLink::new(ring, Arc::clone(&control) as _, meters));
    TransportEvent::Connected { peer, link, control }
}

struct LocalChannel {
    rank: usize,
    peer: usize,
    /// The peer's Scheduler. The doorbell goes straight to it.
    scheduler: Recipient<TransportEvent>,
    /// Absent in a rank's channel to itself.
    transport: Option<Recipient<LocalPacket>>,
}

impl ControlChannel for LocalChannel {
    fn send(&self, message: ControlMessage) {
        let (from, to) = (self.rank, self.peer);
        match &self.transport {
            Some(transport) => transport.do_send(LocalPacket { from, to, message: Some(message) }),
            None => self.scheduler.do_send(TransportEvent::Received { peer: from, message }),
        }
    }

    fn ring_doorbell(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }

    /// Dropping the channel says goodbye, which also covers a rank that ended before it was given the channel.
    fn say_goodbye(&self) {}
}

impl Drop for LocalChannel {
    fn drop(&mut self) {
        if let Some(transport) = &self.transport {
            transport.do_send(LocalPacket { from: self.rank, to: self.peer, message: None });
        }
    }
}

//! The link between ranks of one process: the shared-memory ring, on the heap.
//!
//! Both ends are made at once, so there is no handshake and no [`Connector`](super::connector::Connector).

use std::sync::Arc;

use actix::{Message, Recipient};
use collectix_core::control::ControlMessage;

use super::connector::LinkLabel;
use super::shm::{Region, RingLayout, RingLink, Side};
use super::{ControlChannel, TransportEvent};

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
        let control: Arc<dyn ControlChannel> =
            Arc::new(LocalChannel { rank, peer, scheduler, transport: transport.clone() });
        let link = RingLink::new(region.clone(), layout, side, Arc::clone(&control));
        TransportEvent::Connected {
            peer,
            link: LinkLabel { kind: "local", rank, peer }.attach(link),
            control,
        }
    })
}

/// Returns the event that connects a rank to itself, for the messages that it sends to itself.
pub(crate) fn loopback(rank: usize, scheduler: Recipient<TransportEvent>) -> TransportEvent {
    let layout = RingLayout::among(usize::MAX / 4);
    let control: Arc<dyn ControlChannel> = Arc::new(LoopbackChannel { rank, scheduler });
    let link = RingLink::new(Region::private(layout.bytes()), layout, Side::Both, Arc::clone(&control));
    let link = LinkLabel { kind: "local", rank, peer: rank }.attach(link);
    TransportEvent::Connected { peer: rank, link, control }
}

struct LocalChannel {
    rank: usize,
    peer: usize,
    /// The peer's Scheduler. The doorbell goes straight to it.
    scheduler: Recipient<TransportEvent>,
    transport: Recipient<LocalPacket>,
}

impl ControlChannel for LocalChannel {
    fn send(&self, message: ControlMessage) {
        self.transport.do_send(LocalPacket { from: self.rank, to: self.peer, message: Some(message) });
    }

    fn ring_doorbell(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }

    /// Dropping the channel says goodbye, which also covers a rank that ended before it was given the channel.
    fn say_goodbye(&self) {}
}

impl Drop for LocalChannel {
    fn drop(&mut self) {
        self.transport.do_send(LocalPacket { from: self.rank, to: self.peer, message: None });
    }
}

struct LoopbackChannel {
    rank: usize,
    scheduler: Recipient<TransportEvent>,
}

impl ControlChannel for LoopbackChannel {
    fn send(&self, message: ControlMessage) {
        self.scheduler.do_send(TransportEvent::Received { peer: self.rank, message });
    }

    fn ring_doorbell(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }

    fn say_goodbye(&self) {}
}

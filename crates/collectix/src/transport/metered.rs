//! Counts the payload bytes that a link carries, for the `collectix_link_bytes_total` metric.

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::Arrival;
use metrics::{Counter, counter};

use super::connector::LinkLabel;
use super::{Link, Wake};

/// A link that counts its payload bytes.
pub(super) struct Metered<L> {
    link: L,
    sent: Counter,
    received: Counter,
}

impl<L: Link> Metered<L> {
    pub fn new(link: L, LinkLabel { kind, rank, peer }: LinkLabel) -> Self {
        tracing::debug!(target: "collectix", rank, peer, link = kind, "link opened");
        let count = |direction| {
            let (rank, peer) = (rank.to_string(), peer.to_string());
            counter!("collectix_link_bytes_total", "rank" => rank, "peer" => peer, "link" => kind, "direction" => direction)
        };
        Self { link, sent: count("sent"), received: count("received") }
    }
}

impl<L: Link> collectix_core::link::Link for Metered<L> {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.link.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.link.send(header, payload);
        self.sent.increment(payload.len() as u64);
    }

    fn flush(&mut self) -> usize {
        self.link.flush()
    }

    fn is_in_memory(&self) -> bool {
        self.link.is_in_memory()
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        self.link.peek()
    }

    fn payload(&mut self) -> &[u8] {
        self.link.payload()
    }

    fn consume(&mut self, bytes: usize) {
        self.link.consume(bytes);
        self.received.increment(bytes as u64);
    }

    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        let landed = self.link.land(target, unit);
        self.received.increment(landed as u64);
        landed
    }

    fn is_settled(&mut self) -> bool {
        self.link.is_settled()
    }
}

impl<L: Link> Link for Metered<L> {
    fn watch(&mut self, for_room: bool) -> Wake {
        self.link.watch(for_room)
    }
}

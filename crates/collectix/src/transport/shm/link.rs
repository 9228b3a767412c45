//! A pair of rings as a [`Link`].

use std::sync::Arc;

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::Arrival;

use super::region::Region;
use super::ring::Ring;
use crate::telemetry::LinkMeters;
use crate::transport::{ControlChannel, Link, Wake};

pub(crate) struct RingLink {
    pub ring: Ring<Region>,
    /// Wakes the peer, by the doorbell.
    pub control: Arc<dyn ControlChannel>,
    pub meters: LinkMeters,
}

impl collectix_core::link::Link for RingLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.ring.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.ring.send(header, payload);
        self.meters.sent.increment(payload.len() as u64);
    }

    fn flush(&mut self) -> usize {
        if self.ring.must_wake_peer() {
            self.control.ring_doorbell();
        }
        0
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        self.ring.peek()
    }

    fn payload(&mut self) -> &[u8] {
        self.ring.payload()
    }

    fn consume(&mut self, bytes: usize) {
        self.ring.consume(bytes);
        self.meters.received.increment(bytes as u64);
    }

    fn is_settled(&mut self) -> bool {
        true
    }
}

impl Link for RingLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        self.ring.announce_sleep(for_room);
        Wake::Doorbell
    }
}

//! A pair of rings as a [`Link`].

use std::sync::Arc;

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::Arrival;

use super::region::Region;
use super::ring::{Ring, RingLayout, Side};
use crate::transport::{ControlChannel, Link, Wake};

pub(crate) struct RingLink {
    ring: Ring<Region>,
    control: Arc<dyn ControlChannel>,
}

impl RingLink {
    /// One end of the link that lives in `region`, which was zeroed when it was made.
    pub fn new(region: Region, layout: RingLayout, side: Side, control: Arc<dyn ControlChannel>) -> Self {
        Self { ring: Ring::new(region, layout, side), control }
    }
}

impl collectix_core::link::Link for RingLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.ring.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.ring.send(header, payload);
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

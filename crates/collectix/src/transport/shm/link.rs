//! A pair of rings as a [`Link`].

use std::sync::Arc;

use collectix_core::frame::{Corrupt, GroupId, Header};
use collectix_core::link::Arrival;

use super::loans::{Borrower, Lender};
use super::region::Region;
use super::ring::Ring;
use crate::telemetry::LinkMeters;
use crate::transport::{ControlChannel, Link, Wake};

pub(crate) struct RingLink {
    ring: Ring<Region>,
    lender: Lender,
    borrower: Borrower,
    /// Wakes the peer, by the doorbell.
    control: Arc<dyn ControlChannel>,
    meters: LinkMeters,
}

impl RingLink {
    pub fn new(ring: Ring<Region>, control: Arc<dyn ControlChannel>, meters: LinkMeters) -> Self {
        Self { ring, lender: Lender::default(), borrower: Borrower::default(), control, meters }
    }
}

/// The calls that have lent payloads through this link will fail, and give their buffers back.
impl Drop for RingLink {
    fn drop(&mut self) {
        self.lender.revoke(&mut self.ring, None);
    }
}

impl collectix_core::link::Link for RingLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.ring.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.ring.send(header, payload);
        self.meters.sent.increment(payload.len() as u64);
    }

    fn can_lend(&mut self, payload: &[u8]) -> bool {
        self.lender.can_lend(&mut self.ring, payload)
    }

    fn lend(&mut self, header: &Header, payload: &[u8]) {
        self.lender.lend(&mut self.ring, header, payload);
        self.meters.sent.increment(payload.len() as u64);
    }

    fn revoke_loans(&mut self, group: GroupId) {
        self.lender.revoke(&mut self.ring, Some(group));
    }

    fn is_revoked(&mut self) -> bool {
        self.borrower.is_revoked(&self.ring)
    }

    fn flush(&mut self) -> usize {
        self.lender.announce_freed(&mut self.ring);
        if self.ring.must_wake_peer() {
            self.control.ring_doorbell();
        }
        0
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn kind(&self) -> Option<&'static str> {
        Some(self.meters.kind)
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        match self.ring.peek()? {
            Some(arrival) if Borrower::handles(&arrival.header) => self.borrower.peek(&mut self.ring),
            other => Ok(other),
        }
    }

    fn payload(&mut self) -> &[u8] {
        if self.borrower.has_loan() { self.borrower.payload() } else { self.ring.payload() }
    }

    fn consume(&mut self, bytes: usize) {
        match self.borrower.has_loan() {
            true => self.borrower.consume(&mut self.ring, bytes),
            false => self.ring.consume(bytes),
        }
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

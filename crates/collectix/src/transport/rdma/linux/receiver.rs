//! The receiving half of a link. It reads frames out of the receiving ring, and says where deferred payloads are to go.

use std::ops::Range;

use collectix_core::copy::copy;
use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::{Arrival, Placement};

use super::cache::Found;
use super::notice::{Notice, NoticeKind};
use super::placement::Window;
use super::ring::{Layout, Ring, Slot};
use super::sender::{MAX_FRAMES, can_be_placed};

/// The positions keep this order: `acknowledged <= consumed <= written`.
pub(super) struct Receiver {
    pub ring: Ring,
    layout: Layout,
    acknowledged: u64,
    consumed: u64,
    written: u64,
    /// The deferred payloads of the slots up to here have been written.
    filled: u64,
    unacknowledged_frames: usize,
    head: Option<Head>,
    /// The last payload that could have been placed had a registered buffer as its target.
    is_placing: bool,
    /// A notice for the peer, with the bytes of the ring that go with it.
    request: Option<(Notice, Range<usize>)>,
}

/// The frame that has been peeked.
struct Head {
    header: Header,
    slot: Slot,
    taken: usize,
    payload: Payload,
}

enum Payload {
    InRing,
    /// The sender has it, and has not been asked for it.
    Deferred,
    Pulled,
    Granted(Window),
    /// Its middle is in the window, and its edges are in the ring.
    Placed(Window),
}

impl Receiver {
    pub fn new(ring: Ring) -> Self {
        let (acknowledged, consumed, written, filled, unacknowledged_frames) = Default::default();
        let (layout, head, is_placing, request) = (ring.layout, None, false, None);
        Self {
            ring,
            layout,
            acknowledged,
            consumed,
            written,
            filled,
            unacknowledged_frames,
            head,
            is_placing,
            request,
        }
    }

    pub fn handle_notice(&mut self, notice: Notice) -> Result<(), Corrupt> {
        if notice.kind == NoticeKind::Written {
            self.written = notice.position(self.written, self.acknowledged + self.layout.capacity as u64)?;
            return Ok(());
        }
        self.filled = notice.position(self.consumed.max(self.filled), self.written)?;
        let head = self.head.as_mut().filter(|head| head.slot.end() == self.filled);
        let payload =
            head.map(|head| (std::mem::replace(&mut head.payload, Payload::InRing), &mut head.payload));
        match (notice.kind, payload) {
            (NoticeKind::Placed, Some((Payload::Granted(window), payload))) => {
                window.close();
                *payload = Payload::Placed(window);
            }
            (NoticeKind::Placed, _) => return Err(Corrupt("a payload that was placed without a grant")),
            (_, Some((Payload::Granted(window), _))) => window.close(),
            _ => {}
        }
        Ok(())
    }

    /// Whether a replay of the slots between these positions leaves no gap, and overwrites no slot that is in use.
    pub fn fits_replay(&self, Range { start, end }: &Range<u64>) -> bool {
        *start <= self.acknowledged && *end >= self.written && end - start <= self.layout.capacity as u64
    }

    /// Notes that a replay has put every slot up to `end` into the ring, with its payload.
    pub fn handle_replay(&mut self, end: u64) {
        (self.written, self.filled) = (end, end);
        // This drops an open window, whose write may still be on its way.
        self.head.iter_mut().for_each(|head| head.payload = Payload::InRing);
    }

    /// A number that changes whenever something arrives.
    pub fn progress(&self) -> u64 {
        self.written + self.filled
    }

    pub fn is_empty(&self) -> bool {
        self.consumed == self.written
    }

    /// Whether the sender still has the peeked frame's payload.
    pub fn awaits_payload(&self) -> bool {
        self.head.as_ref().is_some_and(|head| !matches!(head.payload, Payload::InRing | Payload::Placed(_)))
    }

    pub fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if self.head.is_none() && !self.is_empty() {
            let prefix = self.ring.bytes(self.layout.prefix(self.consumed));
            let (header, flag) = prefix.split_first_chunk().expect("a prefix starts with a header");
            let header = Header::decode(header)?;
            let slot = Slot { start: self.consumed, len: header.len as usize, is_deferred: flag[0] != 0 };
            if slot.len > self.layout.segment() || slot.end() > self.written {
                return Err(Corrupt("a frame that is longer than its slot"));
            }
            let is_missing = slot.is_deferred && slot.end() > self.filled;
            let payload = if is_missing { Payload::Deferred } else { Payload::InRing };
            self.head = Some(Head { header, slot, taken: 0, payload });
        }
        Ok(self
            .head
            .as_ref()
            .map(|head| Arrival { header: head.header, remaining: head.slot.len - head.taken }))
    }

    /// Grants the sender the target, if the payload is deferred and `find` has a registration for it.
    pub fn offer_target(
        &mut self,
        target: &mut [u8],
        find: impl FnOnce(&[u8]) -> Option<Found>,
    ) -> Option<Placement> {
        let is_untouched = |head: &&mut Head| matches!(head.payload, Payload::InRing | Payload::Deferred);
        let head = self.head.as_mut().filter(|head| can_be_placed(&head.header)).filter(is_untouched)?;
        let target = target.get_mut(..head.slot.len)?;
        let found = find(target);
        self.is_placing = found.is_some();
        let found = found.filter(|_| matches!(head.payload, Payload::Deferred))?;
        let (window, placement) = Window::open(found, target)?;
        let grant = self.layout.grant(&head.slot);
        self.ring.bytes_mut(grant.clone()).copy_from_slice(bytemuck::bytes_of(&window.grant));
        self.request = Some((Notice::new(NoticeKind::Granted, head.slot.start), grant));
        head.payload = Payload::Granted(window);
        Some(placement)
    }

    /// If the payload has been placed in `target`, adds its edges and consumes it. Returns its length.
    pub fn land_placed(&mut self, target: &mut [u8]) -> Option<usize> {
        let Some(Head { slot, payload: Payload::Placed(window), .. }) = &self.head else { return None };
        let (middle, len) = (window.middle_of(target)?, slot.len);
        let payload = self.ring.bytes(self.layout.payload(slot));
        for edge in [0..middle.start, middle.end..len] {
            copy(&mut target[edge.clone()], &payload[edge]);
        }
        self.consume(len);
        Some(len)
    }

    /// What is left of the payload, if that is in the ring. If it is not, this sets about bringing it there.
    pub fn payload(&mut self) -> &[u8] {
        let Some(head) = &mut self.head else { return &[] };
        let bytes = self.layout.payload(&head.slot);
        match &head.payload {
            Payload::InRing => {}
            Payload::Placed(window) => {
                window.copy_back(self.ring.bytes_mut(bytes.clone()));
                head.payload = Payload::InRing;
            }
            Payload::Deferred => {
                self.request = Some((Notice::new(NoticeKind::Pull, head.slot.start), 0..0));
                (head.payload, self.is_placing) = (Payload::Pulled, false);
                return &[];
            }
            Payload::Pulled | Payload::Granted(_) => return &[],
        }
        &self.ring.bytes(bytes)[head.taken..]
    }

    pub fn consume(&mut self, bytes: usize) {
        let is_over = |head: &mut Head| {
            head.taken += bytes;
            head.taken == head.slot.len
        };
        if let Some(head) = self.head.take_if(is_over) {
            self.consumed = head.slot.end();
            self.unacknowledged_frames += 1;
        }
    }

    pub fn take_request(&mut self) -> Option<(Notice, Range<usize>)> {
        self.request.take()
    }

    /// A sender runs out of room only well beyond these thresholds, so it never waits for a notice that is not due.
    pub fn take_acknowledgement(&mut self) -> Option<Notice> {
        let bytes = (self.consumed - self.acknowledged) as usize;
        (bytes >= self.layout.capacity / 8 || self.unacknowledged_frames >= MAX_FRAMES / 4).then(|| {
            (self.acknowledged, self.unacknowledged_frames) = (self.consumed, 0);
            let kind = if self.is_placing { NoticeKind::ConsumedAndPlacing } else { NoticeKind::Consumed };
            Notice::new(kind, self.consumed)
        })
    }
}

//! The sending half of a link. It fills the sending ring, and makes every write of the queue pair.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix_core::copy::copy;
use collectix_core::frame::{Corrupt, Header, Kind};
use collectix_core::link::MIN_PLACED_BYTES;
use collectix_core::signature::Signature;

use super::notice::{Grant, Notice, NoticeKind};
use super::ring::{Layout, Ring, Slot};
use super::wire::Wire;
use crate::platform::verbs::{RemoteMemory, WorkRequest};

/// How many frames may be unconsumed, and how many writes unfinished, before the link has no room.
pub(super) const MAX_FRAMES: usize = 256;
/// The other half is for deferred payloads and for the receiver's notices, of which a ring's worth of frames needs few.
pub(super) const QUEUE_DEPTH: u32 = 2 * MAX_FRAMES as u32;
/// A shorter payload waits for the next flush, and shares a write with its neighbours.
const SMALL: usize = 16 << 10;
/// An adapter gives up on a write long before this. One that has stopped working may report nothing at all.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// Whether the receiver will copy a frame's payload, rather than reduce it, and it is long enough to be placed.
pub(super) fn can_be_placed(header: &Header) -> bool {
    let is_copied = match Kind::from_repr(header.kind) {
        Some(Kind::Data) => header.signature.op == Signature::NONE,
        kind => matches!(kind, Some(Kind::Content | Kind::Reply)),
    };
    is_copied && header.len as usize >= MIN_PLACED_BYTES
}

/// The positions keep this order: `consumed <= posted <= end`.
pub(super) struct Sender {
    wire: Arc<dyn Wire>,
    ring: Ring,
    layout: Layout,
    /// The start of the peer's rings.
    peer: RemoteMemory,
    consumed: u64,
    posted: u64,
    end: u64,
    /// The end of each slot that the peer has not consumed.
    unconsumed: VecDeque<u64>,
    /// The end of each slot that has not arrived in full, with the size of its frame. `held` is their sum.
    undelivered: VecDeque<(u64, usize)>,
    held: usize,
    /// The slots whose payloads have yet to be posted.
    deferred: VecDeque<Slot>,
    peer_is_placing: bool,
    unfinished_writes: usize,
    /// Since when a sleeper has seen no write finish.
    stalled_since: Option<Instant>,
    /// Why the queue pair cannot be used any more.
    pub failure: Option<String>,
}

impl Sender {
    pub fn new(wire: Arc<dyn Wire>, ring: Ring, peer: RemoteMemory) -> Self {
        let (consumed, posted, end, unconsumed, undelivered, held, deferred) = Default::default();
        let (peer_is_placing, unfinished_writes, stalled_since, failure) = Default::default();
        Self {
            wire,
            layout: ring.layout,
            ring,
            peer,
            consumed,
            posted,
            end,
            unconsumed,
            undelivered,
            held,
            deferred,
            peer_is_placing,
            unfinished_writes,
            stalled_since,
            failure,
        }
    }

    pub fn room(&self, wanted: usize) -> Option<usize> {
        let slot = Slot { start: self.end, len: wanted.min(self.layout.segment()), is_deferred: true };
        let fits = slot.end() - self.consumed <= self.layout.capacity as u64;
        (fits && self.unconsumed.len().max(self.unfinished_writes) < MAX_FRAMES).then_some(slot.len)
    }

    /// Returns whether the payload is deferred.
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> bool {
        let is_deferred = self.peer_is_placing && can_be_placed(header);
        let slot = Slot { start: self.end, len: payload.len(), is_deferred };
        let (prefix, body) = (self.layout.prefix(slot.start), self.layout.payload(&slot));
        let (header_bytes, flag) = self.ring.bytes_mut(prefix.clone()).split_at_mut(Header::SIZE);
        header_bytes.copy_from_slice(header.as_bytes());
        flag.copy_from_slice(&u32::from(is_deferred).to_le_bytes());
        copy(self.ring.bytes_mut(body.clone()), payload);

        self.end = slot.end();
        self.unconsumed.push_back(self.end);
        self.undelivered.push_back((self.end, Header::SIZE + payload.len()));
        self.held += Header::SIZE + payload.len();
        // One write covers contiguous bytes, so a deferred slot ends it, and so does the last slot of a lap.
        if is_deferred {
            self.deferred.push_back(slot);
            self.post_slots(prefix.end);
        } else if payload.len() >= SMALL || self.layout.offset(self.end) < prefix.start {
            self.post_slots(body.end);
        }
        is_deferred
    }

    pub fn flush(&mut self) {
        if self.posted < self.end {
            self.post_slots(self.layout.offset(self.end));
        }
    }

    /// The bytes of the frames from the first on that may not have reached the peer.
    pub fn held(&self) -> usize {
        self.held
    }

    /// The positions of the slots that the peer may still need, and the ring that has them.
    pub fn unconsumed(&self) -> (Range<u64>, &Ring) {
        (self.consumed..self.end, &self.ring)
    }

    pub fn oldest_deferred(&self) -> Option<u64> {
        self.deferred.front().map(|slot| slot.start)
    }

    /// Writes every deferred payload to the peer's ring.
    pub fn push_deferred(&mut self) {
        while let Some(slot) = self.deferred.pop_front() {
            self.post_to_ring(self.layout.payload(&slot), Some(Notice::new(NoticeKind::Pushed, slot.end())));
        }
    }

    /// Sends a notice of the receiving half, with these bytes of its ring. They go to the peer's sending ring.
    pub fn notify(&mut self, notice: Notice, bytes: Range<usize>) {
        self.post(self.layout.receiving(bytes.clone()), self.peer.at(bytes.start), Some(notice));
    }

    /// A write's id is the position up to which everything has arrived once that write has.
    pub fn handle_written(&mut self, delivered: u64) {
        (self.unfinished_writes, self.stalled_since) = (self.unfinished_writes.saturating_sub(1), None);
        self.note_delivery(delivered);
    }

    pub fn handle_notice(&mut self, notice: Notice) -> Result<(), Corrupt> {
        let position = notice.position(self.consumed, self.posted)?;
        match notice.kind {
            // The payload may have been pushed while the grant was on its way.
            NoticeKind::Granted if self.oldest_deferred() != Some(position) => {}
            NoticeKind::Granted => self.place_oldest()?,
            NoticeKind::Pull => self.push_deferred(),
            _ if self.oldest_deferred().is_some_and(|start| start < position) => {
                return Err(Corrupt("an acknowledgement of what was not sent"));
            }
            kind => {
                (self.consumed, self.peer_is_placing) = (position, kind == NoticeKind::ConsumedAndPlacing);
                self.unconsumed.drain(..self.unconsumed.partition_point(|&end| end <= position));
                self.note_delivery(position);
            }
        }
        Ok(())
    }

    /// Fails if writes have been unfinished for too long. The queue pair must have just been polled.
    pub fn check_for_stall(&mut self) {
        if self.unfinished_writes > 0
            && self.stalled_since.get_or_insert_with(Instant::now).elapsed() > STALL_LIMIT
        {
            self.failure = Some(format!("the adapter has finished no write for {STALL_LIMIT:?}"));
        }
    }

    fn place_oldest(&mut self) -> Result<(), Corrupt> {
        let slot = self.deferred[0];
        let Grant { address, key, offset, len } =
            bytemuck::pod_read_unaligned(self.ring.bytes(self.layout.grant(&slot)));
        if u64::from(offset) + u64::from(len) > slot.len as u64 {
            return Err(Corrupt("a grant beyond the end of its payload"));
        }
        let payload = self.layout.payload(&slot);
        let middle = payload.start + offset as usize..payload.start + (offset + len) as usize;
        for edge in [payload.start..middle.start, middle.end..payload.end] {
            if !edge.is_empty() {
                self.post_to_ring(edge, None);
            }
        }
        self.deferred.pop_front();
        self.post(middle, RemoteMemory { address, key }, Some(Notice::new(NoticeKind::Placed, slot.end())));
        Ok(())
    }

    fn note_delivery(&mut self, position: u64) {
        let arrived = self.undelivered.partition_point(|&(end, _)| end <= position);
        self.held -= self.undelivered.drain(..arrived).map(|(_, bytes)| bytes).sum::<usize>();
    }

    /// Posts the slots that have not been, as far as an offset in the ring.
    fn post_slots(&mut self, until: usize) {
        let start = self.layout.offset(std::mem::replace(&mut self.posted, self.end));
        self.post_to_ring(start..until, Some(Notice::new(NoticeKind::Written, self.end)));
    }

    fn post_to_ring(&mut self, bytes: Range<usize>, notice: Option<Notice>) {
        self.post(bytes.clone(), self.peer.at(self.layout.receiving(bytes).start), notice);
    }

    fn post(&mut self, from: Range<usize>, to: RemoteMemory, notice: Option<Notice>) {
        // A later write must not arrive in the place of one that has failed.
        if self.failure.is_some() {
            return;
        }
        let id = self.oldest_deferred().unwrap_or(self.posted);
        match self.wire.post(WorkRequest { id, from, to, immediate: notice.map(Notice::encode) }) {
            Ok(()) => self.unfinished_writes += 1,
            Err(error) => self.failure = Some(error.to_string()),
        }
    }
}

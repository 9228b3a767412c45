//! A lock-free queue of frames in each direction, with one writer and one reader.
//!
//! A frame takes one slot, a cache line with a stamp, the header and any payload of up to 16 bytes.
//! So a short message crosses between cores as a single line. Longer payloads lie, in order, in a
//! data area. Invariants:
//!
//! - The writer owns a slot and its data until it stores the stamp, and the reader owns them from
//!   then until it stores its counters.
//! - Each end keeps its own positions, and checks lengths from the other before use. A peer that
//!   scribbles on the memory can garble payloads, but cannot move an access out of bounds.
//! - An end that is about to sleep sets a flag, and then looks at the ring again. An end that changes the ring
//!   then looks at the flag. Each has a fence between its two steps, so at least one sees the other.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::Arrival;

use super::region::{ALIGNMENT, RingMemory};
use super::store_mode::{self, StoreModeTuner};
use crate::buffer::lendable::MAX_LISTED;

const LINE: usize = 64;
const HEADER_AT: usize = 4;
const INLINE_AT: usize = HEADER_AT + Header::SIZE;
const INLINE_BYTES: usize = LINE - INLINE_AT;
/// How much of a payload is prefetched while its header is checked. The processor prefetches the rest itself.
const PREFETCH_BYTES: usize = 512;
/// A slot is prefetched this many frames early. The other end may be busy with a nearer one.
const SLOTS_AHEAD: u32 = 2;
/// Runs of frames up to this long are prefetched, by a reader once it has found so many without waiting.
const MAX_RUN_BYTES: usize = 4 << 10;
const MIN_BACKLOG: u32 = 8;

// Within a direction: the reader's counters, what the reader sleeps for, then slots, data and the reader's notices.
const FRAMES_READ_AT: usize = 0;
const BYTES_READ_AT: usize = 4;
const SLEEP_AT: usize = ALIGNMENT;
const SLOTS_AT: usize = 2 * ALIGNMENT;

const FOR_FRAMES: u32 = 1;
const FOR_ROOM: u32 = 2;

/// The sizes of one direction. All are powers of two.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingLayout {
    pub(super) slots: usize,
    pub(super) data: usize,
    /// The longest payload, at most half the data. The reader works on one while the writer fills the next.
    pub(super) segment: usize,
    /// How many words the reader has for [telling the writer](Ring::post_notice) what it has done.
    pub(super) notices: usize,
}

impl RingLayout {
    /// Rings shrink as more ranks share a host, each of which may talk to all the others.
    pub fn among(ranks: usize) -> Self {
        let data = ((4 << 20) / ranks.next_power_of_two()).clamp(32 << 10, 512 << 10);
        Self { slots: data >> 11, data, segment: (data / 4).min(32 << 10), notices: MAX_LISTED }
    }

    /// The size of the region that holds both directions.
    pub fn bytes(self) -> usize {
        2 * self.direction_bytes()
    }

    fn direction_bytes(self) -> usize {
        self.notices_at() + self.notices * size_of::<u32>()
    }

    fn notices_at(self) -> usize {
        self.data_at() + self.data
    }

    /// Where the frame after one with this payload begins.
    ///
    /// A short payload is followed by a gap, because the processor reads ahead and would take the lines that the
    /// writer is about to fill. No payload takes more room than a longer one.
    #[inline]
    fn after(self, position: Position, payload: usize) -> Position {
        let len = if payload <= INLINE_BYTES { 0 } else { payload.next_multiple_of(LINE) };
        let room = len.max((2 * len).min(self.segment / 4));
        Position { frames: position.frames.wrapping_add(1), bytes: position.bytes.wrapping_add(room as u32) }
    }

    fn data_at(self) -> usize {
        SLOTS_AT + self.slots * LINE
    }
}

/// Which end of the region this is. The two ends must differ.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Dialler,
    Acceptor,
    /// A rank's link to itself, which reads what it writes.
    Both,
}

/// How far one end has come in one direction. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u32,
    bytes: u32,
}

struct Head {
    header: Header,
    payload: Range<usize>,
}

pub(crate) struct Ring<M> {
    memory: M,
    layout: RingLayout,
    outgoing: usize,
    incoming: usize,
    written: Position,
    /// The reader's position when last looked at. Looking costs a cache miss, so it is rare.
    freed: Position,
    read: Position,
    /// How much of `read` has been published to the writer.
    released: Position,
    head: Option<Head>,
    /// How many frames have been read since the ring was last found empty.
    backlog: u32,
    /// What this end has provided since it last checked for a sleeping peer: `FOR_FRAMES`, `FOR_ROOM` or both.
    unannounced: u32,
    store_mode: StoreModeTuner,
}

impl<M: RingMemory> Ring<M> {
    pub fn new(memory: M, layout: RingLayout, side: Side) -> Self {
        assert!(memory.len() >= layout.bytes());
        let (outgoing, incoming) = match side {
            Side::Dialler => (0, layout.direction_bytes()),
            Side::Acceptor => (layout.direction_bytes(), 0),
            Side::Both => (0, 0),
        };
        let start = Position::default();
        Self {
            memory,
            layout,
            outgoing,
            incoming,
            written: start,
            freed: start,
            read: start,
            released: start,
            head: None,
            backlog: 0,
            unannounced: 0,
            store_mode: StoreModeTuner::default(),
        }
    }

    #[inline]
    pub fn room(&mut self, wanted: usize) -> Option<usize> {
        let len = if wanted <= INLINE_BYTES {
            wanted
        } else {
            wanted.min(self.layout.segment).min(self.until_wrap(self.written))
        };
        if !self.fits(len) {
            self.freed.frames = self.memory.load(self.outgoing + FRAMES_READ_AT, Acquire);
            let bytes = self.memory.load(self.outgoing + BYTES_READ_AT, Acquire);
            // If a reader could be ahead of the writer, room for a payload would not imply room for less.
            if self.written.bytes.wrapping_sub(bytes) as usize <= self.layout.data {
                self.freed.bytes = bytes;
            }
        }
        self.fits(len).then_some(len)
    }

    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8]) {
        assert!(self.fits(payload.len()) && payload.len() <= self.until_wrap(self.written), "there is room");
        let slot = self.slot(self.outgoing, self.written);
        let at = self.payload_at(self.outgoing, self.written, payload.len());
        // SAFETY: the reader has freed this slot and that much data, and will not look before the stamp.
        unsafe {
            if payload.len() < store_mode::MIN_STREAMED_BYTES {
                self.memory.write(at, payload);
            } else {
                self.store_mode.write(&self.memory, at, payload);
            }
            self.memory.write(slot + HEADER_AT, header.as_bytes());
        }
        self.written = self.layout.after(self.written, payload.len());
        self.memory.store(slot, self.written.frames, Release);
        if self.unannounced & FOR_FRAMES != 0 {
            self.prefetch_room_after_next(payload.len());
        }
        self.unannounced |= FOR_FRAMES;
        self.memory.prefetch_for_write(self.slot_ahead(self.outgoing, self.written));
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if let Some(head) = &self.head {
            return Ok(Some(Arrival { header: head.header, remaining: head.payload.len() }));
        }
        let slot = self.slot(self.incoming, self.read);
        if !self.is_stamped(self.read) {
            self.backlog = 0;
            return Ok(None);
        }
        // SAFETY: the stamp has handed the slot to this end.
        let bytes = unsafe { self.memory.read(slot + HEADER_AT..slot + INLINE_AT) };
        let header = Header::decode(bytes.try_into().expect("the range is a header long"))?;
        let len = header.len as usize;
        if len > self.until_wrap(self.read) {
            return Err(Corrupt("a frame that overruns the ring"));
        }
        let at = self.payload_at(self.incoming, self.read, len);
        self.head = Some(Head { header, payload: at..at + len });
        if len > INLINE_BYTES {
            (at..at + len.min(PREFETCH_BYTES)).step_by(LINE).for_each(|line| self.memory.prefetch(line));
        }
        self.backlog = self.backlog.saturating_add(1);
        if self.backlog >= MIN_BACKLOG {
            self.prefetch_frame_after_next(len);
        }
        Ok(Some(Arrival { header, remaining: len }))
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        // SAFETY: this end owns the payload until `consume`, which cannot be called while it is borrowed.
        self.head.as_ref().map_or(&[], |head| unsafe { self.memory.read(head.payload.clone()) })
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        let Some(head) = &mut self.head else { return };
        head.payload.start += bytes;
        if head.payload.is_empty() {
            self.read = self.layout.after(self.read, head.header.len as usize);
            self.head = None;
            // Releasing costs a fence. A writer never needs more than the half that this leaves it.
            if self.read.frames.wrapping_sub(self.released.frames) as usize >= self.layout.slots / 2
                || self.read.bytes.wrapping_sub(self.released.bytes) as usize >= self.layout.data / 2
            {
                self.released = self.read;
                self.memory.store(self.incoming + BYTES_READ_AT, self.read.bytes, Release);
                self.memory.store(self.incoming + FRAMES_READ_AT, self.read.frames, Release);
                self.unannounced |= FOR_ROOM;
            }
        }
    }

    /// The first word of the peeked frame's payload, which the writer may [amend](Self::amend) at any time, and the rest.
    /// Whatever this end has read before is read before the word is.
    pub fn amendable_payload(&self) -> Option<(u32, &[u8])> {
        let payload =
            self.head.as_ref().map(|head| head.payload.clone()).filter(|it| it.len() == INLINE_BYTES)?;
        fence(Acquire);
        // SAFETY: as in `payload`. The writer changes only the first word.
        Some((self.memory.load(payload.start, Relaxed), unsafe {
            self.memory.read(payload.start + 4..payload.end)
        }))
    }

    /// Sets bits in the first word of each chosen frame that the reader may not have finished with. Only a frame that fills
    /// its slot can be chosen. The change is visible before anything that this thread writes afterwards.
    pub fn amend(&mut self, bits: u32, is_chosen: impl Fn(&Header) -> bool) {
        for back in 1..=(self.written.frames.wrapping_sub(self.freed.frames)).min(self.layout.slots as u32) {
            let slot = self
                .slot(self.outgoing, Position { frames: self.written.frames.wrapping_sub(back), bytes: 0 });
            // SAFETY: only this end writes its outgoing slots.
            let header: Header =
                bytemuck::pod_read_unaligned(unsafe { self.memory.read(slot + HEADER_AT..slot + INLINE_AT) });
            if header.len as usize == INLINE_BYTES && is_chosen(&header) {
                self.memory.fetch_or(slot + INLINE_AT, bits);
            }
        }
        self.memory.fence();
    }

    /// Sets one of the words that the other end reads with [`Self::notice`].
    pub fn post_notice(&self, index: usize, value: u32) {
        self.memory.store(
            self.incoming + self.layout.notices_at() + index * size_of::<u32>(),
            value,
            Release,
        );
    }

    pub fn notice(&self, index: usize) -> u32 {
        self.memory.load(self.outgoing + self.layout.notices_at() + index * size_of::<u32>(), Acquire)
    }

    pub fn announce_sleep(&mut self, for_room: bool) {
        self.memory.fetch_or(self.incoming + SLEEP_AT, if for_room { FOR_ROOM } else { FOR_FRAMES });
        self.memory.fence();
    }

    /// Whether the other end is asleep waiting for what this end has provided. It is true once for each sleep.
    #[inline]
    pub fn must_wake_peer(&mut self) -> bool {
        let unannounced = std::mem::take(&mut self.unannounced);
        if unannounced == 0 {
            return false;
        }
        self.memory.fence();
        let sleep = self.outgoing + SLEEP_AT;
        self.memory.load(sleep, Relaxed) & unannounced != 0 && self.memory.take(sleep) != 0
    }

    /// In a run of short frames, each would wait for its lines to come from the other core. So both ends guess that the
    /// run goes on at this length, and fetch the lines of a later frame.
    #[inline(never)]
    fn prefetch_room_after_next(&self, len: usize) {
        let later = self.layout.after(self.written, len);
        let is_free = later.bytes.wrapping_sub(self.freed.bytes) as usize + len <= self.layout.data;
        if (INLINE_BYTES + 1..=MAX_RUN_BYTES.min(self.until_wrap(later))).contains(&len) && is_free {
            let at = self.payload_at(self.outgoing, later, len);
            (at..at + len).step_by(LINE).for_each(|line| self.memory.prefetch_for_write(line));
        }
    }

    /// Only a frame that has been stamped is fetched, or its lines would be taken from the writer too early.
    #[inline(never)]
    fn prefetch_frame_after_next(&self, len: usize) {
        let later = self.layout.after(self.layout.after(self.read, len), len);
        if len <= MAX_RUN_BYTES.min(self.until_wrap(later)) && self.is_stamped(later) {
            let at = self.payload_at(self.incoming, later, len);
            (at..at + len).step_by(LINE).for_each(|line| self.memory.prefetch(line));
            self.memory.prefetch(self.slot_ahead(self.incoming, later));
        }
    }

    #[inline]
    fn is_stamped(&self, position: Position) -> bool {
        self.memory.load(self.slot(self.incoming, position), Acquire) == position.frames.wrapping_add(1)
    }

    #[inline]
    fn fits(&self, len: usize) -> bool {
        let next = self.layout.after(self.written, len);
        next.frames.wrapping_sub(self.freed.frames) as usize <= self.layout.slots
            && next.bytes.wrapping_sub(self.freed.bytes) as usize <= self.layout.data
    }

    #[inline]
    fn until_wrap(&self, position: Position) -> usize {
        self.layout.data - (position.bytes as usize & (self.layout.data - 1))
    }

    #[inline]
    fn slot(&self, direction: usize, position: Position) -> usize {
        direction + SLOTS_AT + (position.frames as usize & (self.layout.slots - 1)) * LINE
    }

    #[inline]
    fn slot_ahead(&self, direction: usize, position: Position) -> usize {
        self.slot(direction, Position { frames: position.frames.wrapping_add(SLOTS_AHEAD), ..position })
    }

    #[inline]
    fn payload_at(&self, direction: usize, position: Position, len: usize) -> usize {
        if len <= INLINE_BYTES {
            self.slot(direction, position) + INLINE_AT
        } else {
            direction + self.layout.notices_at() - self.until_wrap(position)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use bytemuck::Zeroable;

    use super::super::Region;
    use super::*;

    /// Each ring is kept full, so that gaps lie right against unread frames.
    #[test]
    fn frames_of_mixed_lengths_come_through_a_full_ring_intact() {
        for layout in [2, 128].map(RingLayout::among) {
            let region = Region::private(layout.bytes());
            let [mut writer, mut reader] =
                [Side::Dialler, Side::Acceptor].map(|side| Ring::new(region.clone(), layout, side));
            let mut lengths = (0..).map(|index: usize| index * 7919 % (16 << (index % 13))).peekable();
            let mut unread = VecDeque::new();
            for turn in 0..10_000 {
                while let Some(len) = writer.room(*lengths.peek().unwrap()) {
                    assert!((0..len).step_by(LINE).all(|less| writer.fits(less)));
                    let payload = vec![((turn + unread.len()) % 255 + 1) as u8; len];
                    writer.send(&Header { len: len as u32, ..Header::zeroed() }, &payload);
                    unread.push_back(payload);
                    lengths.next();
                }
                let expected = unread.pop_front().expect("an empty ring has room");
                assert_eq!(reader.peek().unwrap().unwrap().remaining, expected.len());
                assert!(reader.payload() == expected, "frame {turn}");
                reader.consume(expected.len());
            }
        }
    }
}

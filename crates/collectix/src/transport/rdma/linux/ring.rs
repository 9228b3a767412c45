//! The registered memory of one end of a link: a ring that it sends from, and a ring that its peer writes to.
//!
//! A frame has a *slot*, at the same place in the sender's ring and in the receiver's. A *position* counts the bytes of
//! all slots so far. A slot never wraps: one that starts near the end runs on into spare room behind the ring.
//!
//! ```text
//!   an eager slot     header, 0 │ payload
//!   a deferred slot   header, 1 │ the receiver's grant │ payload
//! ```

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use collectix_core::frame::Header;
use memmap2::{Advice, MmapMut, MmapRaw};

use super::notice::Grant;
use crate::transport::resumable::MAX_RECORD;

/// Every slot starts at a multiple of this.
pub(super) const SLOT_ALIGNMENT: usize = 64;
/// The header, and a word that says whether the payload is deferred.
pub(super) const PREFIX: usize = Header::SIZE + 4;
const GRANT_OFFSET: usize = 64;
const DEFERRED_OFFSET: usize = 128;

const MIN_CAPACITY: usize = 256 << 10;
const MAX_CAPACITY: usize = 1 << 20;
/// The rings shrink as the job grows, so that a rank with a link to every other has about this much in each direction.
const TOTAL_CAPACITY: usize = 64 << 20;

// A frame for which the ring had room may find that the link has just moved to TCP.
const _: () = assert!(Header::SIZE + MAX_CAPACITY / 4 <= MAX_RECORD);

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// How far the sender may be ahead of what the receiver has consumed. It is a power of two.
    pub capacity: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub start: u64,
    /// Of the payload.
    pub len: usize,
    pub is_deferred: bool,
}

impl Slot {
    pub fn end(&self) -> u64 {
        self.start + (self.payload_offset() + self.len).next_multiple_of(SLOT_ALIGNMENT) as u64
    }

    fn payload_offset(&self) -> usize {
        if self.is_deferred { DEFERRED_OFFSET } else { PREFIX }
    }
}

impl Layout {
    pub fn among(ranks: usize) -> Self {
        Self {
            capacity: (TOTAL_CAPACITY / ranks.max(1)).next_power_of_two().clamp(MIN_CAPACITY, MAX_CAPACITY),
        }
    }

    /// The longest payload.
    pub fn segment(self) -> usize {
        self.capacity / 4
    }

    /// The size of one ring with its spare room.
    fn ring_bytes(self) -> usize {
        self.capacity + DEFERRED_OFFSET + self.segment()
    }

    /// Where a range of the receiving ring lies in the memory of an end. The sending ring comes first.
    pub fn receiving(self, bytes: Range<usize>) -> Range<usize> {
        self.ring_bytes() + bytes.start..self.ring_bytes() + bytes.end
    }

    pub fn offset(self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }

    pub fn prefix(self, start: u64) -> Range<usize> {
        self.offset(start)..self.offset(start) + PREFIX
    }

    pub fn grant(self, slot: &Slot) -> Range<usize> {
        let start = self.offset(slot.start) + GRANT_OFFSET;
        start..start + size_of::<Grant>()
    }

    pub fn payload(self, slot: &Slot) -> Range<usize> {
        let start = self.offset(slot.start) + slot.payload_offset();
        start..start + slot.len
    }

    /// Two ranges of a ring that hold all the slots between two positions, which are at most the capacity apart.
    pub fn spans(self, Range { start, end }: Range<u64>) -> [Range<usize>; 2] {
        let (first, len) = (self.offset(start), (end - start) as usize);
        match first + len <= self.capacity {
            true => [first..first + len, 0..0],
            false => [first..self.ring_bytes().min(first + len), 0..self.offset(end)],
        }
    }
}

pub(super) struct Rings {
    pub sending: Ring,
    pub receiving: Ring,
}

impl Rings {
    /// Also returns the memory of both, for the adapter.
    pub fn new(layout: Layout) -> io::Result<(Self, Arc<MmapRaw>)> {
        let mapping = Arc::new(MmapRaw::from(MmapMut::map_anon(2 * layout.ring_bytes())?));
        // On an older kernel, a fork would leave the pinned pages to the child.
        mapping.advise(Advice::DontFork)?;
        let ring = |start| Ring { mapping: Arc::clone(&mapping), start, layout };
        Ok((Self { sending: ring(0), receiving: ring(layout.ring_bytes()) }, mapping))
    }
}

/// Apart from the adapter, only this reaches its part of the mapping.
pub(super) struct Ring {
    mapping: Arc<MmapRaw>,
    start: usize,
    pub layout: Layout,
}

impl Ring {
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the bytes lie in the mapping. The peer writes a part of a slot only before its notice for that part,
        // and any bytes are valid.
        unsafe { &*self.locate(range) }
    }

    pub fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as above, and this ring is borrowed exclusively.
        unsafe { &mut *self.locate(range) }
    }

    fn locate(&self, range: Range<usize>) -> *mut [u8] {
        assert!(
            range.start <= range.end && range.end <= self.layout.ring_bytes(),
            "{range:?} is not in the ring"
        );
        std::ptr::slice_from_raw_parts_mut(
            self.mapping.as_mut_ptr().wrapping_add(self.start + range.start),
            range.len(),
        )
    }
}

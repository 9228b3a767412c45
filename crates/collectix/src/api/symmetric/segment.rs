//! One rank's copy of a symmetric buffer, as this process reaches it.
//!
//! Others write it at any time, so a [`Segment`] makes no reference to its bytes. It reaches them only by atomics and by
//! [`racy_copy`]. A collective has a mapping of its own: [`InPlace`].
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use collectix_core::rma::{Change, Update, Window};

use super::racy_copy::racy_copy;
use crate::buffer::lendable::LendableMemory;
use crate::platform::host::Mapping;
use crate::runtime::worker::{LARGE_BYTES, dispose};

/// The flags have two cache lines to themselves, before the elements.
const HEADER_BYTES: usize = 128;
const IS_ASLEEP: usize = 0;
const IS_FREED: usize = 4;

pub(super) struct Segment {
    header: *mut u8,
    bytes: usize,
    owner: Option<Box<dyn Send + Sync>>,
}

// SAFETY: the memory lives as long as its owner, and is only reached as the module says.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// The size of a segment with so many bytes of elements, if this process could allocate that much.
    pub fn extent(bytes: usize) -> io::Result<usize> {
        let extent = bytes.saturating_add(HEADER_BYTES);
        // Shared memory of any size can be made, and fails only when it is touched.
        Vec::<u8>::new().try_reserve_exact(extent).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(extent)
    }

    /// Memory that only this process reaches.
    pub fn private(extent: usize) -> Self {
        // The allocator may zero a large block by writing it, whereas the system zeroes each page when it is first used.
        if let Some(Ok(mut map)) = (extent >= LARGE_BYTES).then(|| memmap2::MmapMut::map_anon(extent)) {
            return Self {
                header: map.as_mut_ptr(),
                bytes: extent - HEADER_BYTES,
                owner: Some(Box::new(map)),
            };
        }
        let mut words = vec![0_u64; extent.div_ceil(8)];
        Self { header: words.as_mut_ptr().cast(), bytes: extent - HEADER_BYTES, owner: Some(Box::new(words)) }
    }

    pub fn mapped(map: Mapping) -> Self {
        Self { header: map.as_mut_ptr(), bytes: map.len() - HEADER_BYTES, owner: Some(Box::new(map)) }
    }

    pub fn mark_freed(&self) {
        self.flag(IS_FREED).store(1, SeqCst);
    }

    #[inline]
    pub fn is_freed(&self) -> bool {
        self.flag(IS_FREED).load(Relaxed) != 0
    }

    /// Whether its rank must be woken. Ask after a write and a full fence.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.flag(IS_ASLEEP).load(SeqCst) != 0 && self.flag(IS_ASLEEP).swap(0, SeqCst) != 0
    }

    #[inline]
    fn flag(&self, at: usize) -> &AtomicU32 {
        // SAFETY: the flags are aligned, within the header, and only ever reached so.
        unsafe { AtomicU32::from_ptr(self.header.add(at).cast()) }
    }

    #[inline]
    fn place(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.bytes && len <= self.bytes - at, "an access has been checked against its buffer");
        self.header.wrapping_add(HEADER_BYTES + at)
    }

    #[inline]
    fn word<A>(&self, at: usize) -> *mut A {
        assert!(at.is_multiple_of(size_of::<A>()));
        self.place(at, size_of::<A>()).cast()
    }
}

/// Unmapping a large segment takes milliseconds, and a segment may be dropped on an executor or under a rank's lock.
impl Drop for Segment {
    fn drop(&mut self) {
        self.owner.take_if(|_| self.bytes >= LARGE_BYTES).into_iter().for_each(dispose);
    }
}

impl Window for Segment {
    #[inline]
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn write(&self, at: usize, source: &[u8]) {
        // SAFETY: the place is in bounds, and no slice lies in a segment.
        unsafe { racy_copy(source.as_ptr(), self.place(at, source.len()), source.len()) }
    }

    #[inline]
    fn read(&self, at: usize, target: &mut [u8]) {
        // SAFETY: as in `write`.
        unsafe { racy_copy(self.place(at, target.len()), target.as_mut_ptr(), target.len()) }
        fence(Acquire);
    }

    #[inline]
    fn update(&self, &Update { at, operand, expected, width, change, .. }: &Update) -> u64 {
        macro_rules! apply {
            ($atomic:ty, $integer:ty) => {{
                // SAFETY: the word is in bounds and aligned.
                let word = unsafe { <$atomic>::from_ptr(self.word(at as usize)) };
                let (operand, expected) = (operand as $integer, expected as $integer);
                u64::from(match Change::from_repr(change).expect("an update has been checked") {
                    Change::Swap => word.swap(operand, SeqCst),
                    Change::Add => word.fetch_add(operand, SeqCst),
                    Change::And => word.fetch_and(operand, SeqCst),
                    Change::Or => word.fetch_or(operand, SeqCst),
                    Change::Xor => word.fetch_xor(operand, SeqCst),
                    Change::CompareSwap => {
                        word.compare_exchange(expected, operand, SeqCst, SeqCst).unwrap_or_else(|found| found)
                    }
                })
            }};
        }
        if width == 4 { apply!(AtomicU32, u32) } else { apply!(AtomicU64, u64) }
    }

    #[inline]
    fn load(&self, at: usize) -> u64 {
        // SAFETY: the word is in bounds and aligned.
        unsafe { AtomicU64::from_ptr(self.word(at)) }.load(SeqCst)
    }

    fn announce_sleep(&self) {
        self.flag(IS_ASLEEP).store(1, SeqCst);
    }
}

/// This rank's copy, as the one collective that is running on it reaches it.
///
/// No access to the buffer goes through this mapping. So to the collective, a put that races with it is what a peer that
/// scribbles on a ring is to the link: it can garble elements, for which any bytes are valid, and nothing else.
pub(super) struct InPlace(Arc<LendableMemory>);

impl InPlace {
    pub fn new(memory: &Arc<LendableMemory>) -> Self {
        Self(Arc::clone(memory))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let map = self.0.mapping();
        // SAFETY: the bytes are in bounds. Only the engine asks for them, under its rank's lock, and for one call at a time.
        unsafe {
            std::slice::from_raw_parts_mut(map.as_mut_ptr().add(HEADER_BYTES), map.len() - HEADER_BYTES)
        }
    }
}

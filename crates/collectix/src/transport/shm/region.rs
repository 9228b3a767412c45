//! Memory that both ends of a ring can reach.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use collectix_core::copy::{copy, prefetch, prefetch_for_write, stream};

use crate::platform::host::Mapping;

/// Two lines, because neighbouring lines are fetched together.
pub(super) const ALIGNMENT: usize = 128;

/// What the ring's protocol needs of memory. The model checker supplies its own.
pub(crate) trait RingMemory {
    fn len(&self) -> usize;
    fn load(&self, at: usize, order: Ordering) -> u32;
    fn store(&self, at: usize, value: u32, order: Ordering);
    fn fetch_or(&self, at: usize, bits: u32);
    fn take(&self, at: usize) -> u32;
    fn fence(&self);

    /// Each says that a cache line is about to be read, or written.
    fn prefetch(&self, _at: usize) {}
    fn prefetch_for_write(&self, _at: usize) {}

    /// # Safety
    /// The other end must not write these bytes while the slice lives.
    unsafe fn read(&self, range: Range<usize>) -> &[u8];

    /// # Safety
    /// Nobody else may be reading or writing these bytes.
    unsafe fn write(&self, at: usize, bytes: &[u8]);

    /// Writes past the cache, if the processor can.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn stream(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.write(at, bytes) }
    }
}

/// A handle on zero-initialised shared bytes. Every access is checked against its bounds.
#[derive(Clone)]
pub(crate) struct Region {
    base: NonNull<u8>,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: `base` stays valid while `_owner` lives, and is reached only by atomics or unsafe methods.
unsafe impl Send for Region {}

impl Region {
    /// Memory of this process. A page takes up room only once it is used.
    pub fn private(len: usize) -> Self {
        let mut bytes = vec![0_u8; len + ALIGNMENT];
        let start = bytes.as_mut_ptr();
        let base = NonNull::new(start.wrapping_add(start.addr().next_multiple_of(ALIGNMENT) - start.addr()));
        Self { base: base.expect("an allocation is not null"), len, _owner: Arc::new(bytes) }
    }

    /// A writable mapping that cannot shrink.
    pub fn mapped(map: Mapping) -> Self {
        Self {
            base: NonNull::new(map.as_mut_ptr()).expect("a mapping is not null"),
            len: map.len(),
            _owner: Arc::new(map),
        }
    }

    #[inline]
    fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at, "a ring stays within its region");
        self.base.as_ptr().wrapping_add(at)
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU32 {
        assert!(at.is_multiple_of(4));
        // SAFETY: the word is in bounds and aligned, and the protocol reaches its words by atomics only.
        unsafe { AtomicU32::from_ptr(self.pointer(at, 4).cast()) }
    }
}

impl RingMemory for Region {
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u32 {
        self.word(at).load(order)
    }

    #[inline]
    fn store(&self, at: usize, value: u32, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn fetch_or(&self, at: usize, bits: u32) {
        self.word(at).fetch_or(bits, Ordering::Relaxed);
    }

    fn take(&self, at: usize) -> u32 {
        self.word(at).swap(0, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn prefetch(&self, at: usize) {
        prefetch(self.pointer(at, 1));
    }

    #[inline]
    fn prefetch_for_write(&self, at: usize) {
        prefetch_for_write(self.pointer(at, 1));
    }

    #[inline]
    unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the bytes are in bounds and initialised, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.pointer(range.start, range.len()), range.len()) }
    }

    #[inline]
    unsafe fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the bytes are in bounds, and the caller has them to itself, so `bytes` lies elsewhere.
        copy(unsafe { std::slice::from_raw_parts_mut(self.pointer(at, bytes.len()), bytes.len()) }, bytes);
    }

    unsafe fn stream(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as for `write`.
        stream(unsafe { std::slice::from_raw_parts_mut(self.pointer(at, bytes.len()), bytes.len()) }, bytes);
    }
}

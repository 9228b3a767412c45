//! Device and pinned memory. Queued work holds an [`Arc`] of each block that it will touch, which is how a
//! premature free is caught.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::error::{HipError, HipResult, broken, require};
use crate::race::{Access, Shadow};
use crate::reservation::Reservation;
use crate::storage::Storage;

/// The size of a device's memory, which no one allocation may exceed.
pub const CAPACITY: u64 = 16 << 30;
const PAGE: usize = 4096;
/// What new memory holds, so that nothing can count on zeros.
const POISON: u8 = 0xa5;

pub struct Block<S> {
    pub device: usize,
    pub len: usize,
    start: usize,
    shadow: Shadow,
    storage: S,
}

/// The bytes are kept apart from the addresses that stand for them.
pub struct OnDevice {
    bytes: Mutex<Storage>,
    _addresses: Reservation,
}

pub struct Pinned {
    start: usize,
    layout: Layout,
    portable: bool,
}

impl Block<OnDevice> {
    pub fn on_device(device: usize, len: usize) -> HipResult<Self> {
        if len as u64 > CAPACITY {
            return Err(HipError::OutOfMemory);
        }
        Self::over(device, Storage::Private(vec![POISON; len]))
    }

    pub fn storage(&self) -> MutexGuard<'_, Storage> {
        self.storage.bytes.lock()
    }

    pub fn over(device: usize, mut bytes: Storage) -> HipResult<Self> {
        let len = bytes.bytes().len();
        // The spare page keeps an overrun from landing in a neighbour.
        let addresses = Reservation::new(len + PAGE).ok_or(HipError::OutOfMemory)?;
        let start = addresses.start();
        let storage = OnDevice { bytes: Mutex::new(bytes), _addresses: addresses };
        Ok(Self { device, len, start, shadow: Shadow::default(), storage })
    }
}

impl Block<Pinned> {
    pub fn pinned(device: usize, len: usize, portable: bool) -> HipResult<Self> {
        let layout = Layout::from_size_align(len.max(1), PAGE).ok().filter(|_| len as u64 <= CAPACITY);
        let layout = layout.ok_or(HipError::OutOfMemory)?;
        // SAFETY: the size is not zero.
        let memory = unsafe { std::alloc::alloc(layout) };
        if memory.is_null() {
            return Err(HipError::OutOfMemory);
        }
        // SAFETY: the allocation is new, and at least this long.
        unsafe { memory.write_bytes(POISON, len) };
        let start = memory as usize;
        Ok(Self {
            device,
            len,
            start,
            shadow: Shadow::default(),
            storage: Pinned { start, layout, portable },
        })
    }

    pub fn is_pinned_for(&self, device: usize) -> bool {
        self.storage.portable || self.device == device
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the allocation that `Block::pinned` made.
        unsafe { std::alloc::dealloc(self.start as *mut u8, self.layout) };
    }
}

/// Part of a block, in bounds.
pub struct BlockRange<S> {
    pub block: Arc<Block<S>>,
    range: Range<usize>,
}

impl<S> BlockRange<S> {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn access(&self, is_write: bool) -> Access {
        let addresses = self.block.start + self.range.start..self.block.start + self.range.end;
        Access { shadow: self.block.shadow.clone(), addresses, is_write }
    }
}

impl BlockRange<OnDevice> {
    pub fn bytes(&self) -> MappedMutexGuard<'_, [u8]> {
        MutexGuard::map(self.block.storage(), |storage| &mut storage.bytes()[self.range.clone()])
    }
}

impl BlockRange<Pinned> {
    fn as_ptr(&self) -> *mut u8 {
        (self.block.start + self.range.start) as *mut u8
    }

    /// Reads a range of four aligned bytes, which the host stores to atomically.
    pub fn load(&self) -> u32 {
        assert!(self.len() == 4 && self.as_ptr().cast::<u32>().is_aligned());
        // SAFETY: the bytes are aligned, and alive for as long as their block.
        unsafe { AtomicU32::from_ptr(self.as_ptr().cast()) }.load(Acquire)
    }
}

/// Memory that a kernel can work on.
pub enum Reachable {
    /// No bytes, whatever the address.
    Empty,
    Device(BlockRange<OnDevice>),
    Pinned(BlockRange<Pinned>),
}

impl Reachable {
    pub fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Device(span) => span.len(),
            Self::Pinned(span) => span.len(),
        }
    }

    pub fn access(&self, is_write: bool) -> Option<Access> {
        match self {
            Self::Empty => None,
            Self::Device(span) => Some(span.access(is_write)),
            Self::Pinned(span) => Some(span.access(is_write)),
        }
    }

    pub fn read(&self) -> Vec<u8> {
        match self {
            Self::Empty => Vec::new(),
            Self::Device(span) => span.bytes().to_vec(),
            // SAFETY: the range is in a live block, which the host leaves alone while work on it is queued.
            Self::Pinned(span) => unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len()) }.to_vec(),
        }
    }

    pub fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len());
        match self {
            Self::Empty => {}
            Self::Device(span) => span.bytes().copy_from_slice(bytes),
            // SAFETY: as in `read`, and the lengths are equal.
            Self::Pinned(span) => unsafe { span.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) },
        }
    }
}

/// The live blocks of one kind, by address.
pub struct Heap<S>(Mutex<BTreeMap<usize, Arc<Block<S>>>>);

impl<S> Heap<S> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn insert(&self, block: Block<S>) -> usize {
        let start = block.start;
        self.0.lock().insert(start, Arc::new(block));
        start
    }

    pub fn remove(&self, start: usize) -> Block<S> {
        let block = self.0.lock().remove(&start);
        let block = block.unwrap_or_else(|| broken("only a live allocation of the same kind may be freed"));
        Arc::into_inner(block)
            .unwrap_or_else(|| broken("memory may not be freed while work on it is pending"))
    }

    /// The `len` bytes at `address`, if that is in a block.
    pub fn find(&self, address: usize, len: usize) -> Option<BlockRange<S>> {
        let blocks = self.0.lock();
        let (start, block) = blocks.range(..=address).next_back()?;
        let offset = Some(address - start).filter(|&offset| offset < block.len)?;
        require(len <= block.len - offset, "a range must stay within the bounds of its allocation");
        Some(BlockRange { block: block.clone(), range: offset..offset + len })
    }
}

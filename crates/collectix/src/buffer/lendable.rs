//! The memory of this process that its peers on the host can map and read.
//!
//! Such memory is listed by address. So a link recognises any part of it, whichever type of buffer a call was given.

#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;
use slab::Slab;

use crate::platform::host::{self, Mapping, MemoryHandle, MemoryName};
use crate::platform::{files, fork};

/// How many allocations are listed at most. Each keeps a file descriptor open.
pub(crate) const MAX_LISTED: usize = 256;

static LISTINGS: RwLock<Slab<Listing>> = RwLock::new(Slab::new());
/// Counts the allocations that have been listed, and those that have been taken off the list.
static CHANGES: AtomicU32 = AtomicU32::new(0);

/// What a peer must be told in order to map an allocation.
#[derive(Clone, Debug)]
pub(crate) struct Listing {
    /// Below [`MAX_LISTED`]. A later allocation may have the same index, but never the same serial number.
    pub index: usize,
    pub serial: u32,
    pub name: MemoryName,
    pub addresses: Range<usize>,
}

/// The allocation that holds all of these bytes, if one does.
#[inline]
pub(crate) fn find(bytes: &[u8]) -> Option<Listing> {
    let Range { start, end } = bytes.as_ptr_range();
    let holds =
        |listing: &&Listing| listing.addresses.start <= start.addr() && end.addr() <= listing.addresses.end;
    (changes() > 0).then(|| LISTINGS.read().iter().map(|(_, listing)| listing).find(holds).cloned())?
}

pub(crate) fn is_listed(index: usize, serial: u32) -> bool {
    LISTINGS.read().get(index).is_some_and(|listing| listing.serial == serial)
}

/// A number that changes whenever the list does.
#[inline]
pub(crate) fn changes() -> u32 {
    CHANGES.load(Relaxed)
}

/// Zeroed memory that is listed for as long as it lives.
pub(crate) struct LendableMemory {
    mapping: ManuallyDrop<Mapping>,
    handle: MemoryHandle,
    name: MemoryName,
    index: usize,
    /// How many times the process that made it had been forked.
    generation: usize,
}

impl LendableMemory {
    /// Fails if the list is full, or the system refuses.
    pub fn new(len: usize) -> io::Result<Self> {
        let (mapping, name, handle) = host::create_memory(len)?;
        let start = mapping.as_mut_ptr().addr();
        let mut listings = LISTINGS.write();
        // The program and the links need descriptors too.
        if listings.len() >= MAX_LISTED.min(files::descriptor_limit() / 4) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let (index, serial) = (listings.vacant_key(), CHANGES.fetch_add(1, Relaxed).wrapping_add(1));
        listings.insert(Listing { index, serial, name, addresses: start..start + len });
        Ok(Self { mapping: ManuallyDrop::new(mapping), handle, name, index, generation: fork::generation() })
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    pub fn name(&self) -> MemoryName {
        self.name
    }

    /// Gives the pages back to the system without waiting for the peers to unmap them.
    pub fn discard(&mut self) {
        if self.is_in_own_process() {
            host::discard_memory(&self.handle, self.mapping.len());
        }
    }

    fn is_in_own_process(&self) -> bool {
        self.generation == fork::generation()
    }
}

impl Drop for LendableMemory {
    fn drop(&mut self) {
        // In a forked child the list may be locked for good, and something else may lie at the mapping's address.
        if self.is_in_own_process() {
            LISTINGS.write().remove(self.index);
            CHANGES.fetch_add(1, Relaxed);
            // SAFETY: the mapping is not used again.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}

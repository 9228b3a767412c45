//! Pinned host memory: each device's pool of bounce buffers, and each rank's budget for them.
//!
//! Pinning memory is slow and freeing it waits for the whole device, so the buffers are reused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use collectix_device::{Device, DeviceError, Pinned};
use parking_lot::Mutex;

/// There are few sizes, so that the buffers of one call suit the next. A tile is at most two rounds of a network.
const SIZES: [usize; 5] = [64 << 10, 256 << 10, 1 << 20, 4 << 20, 8 << 20];
/// How many bytes a pool keeps once its device is idle.
const KEPT_WHEN_IDLE: usize = 62 << 20;
/// A rank's calls prefetch only while they hold less than this many bytes.
const BUDGET: usize = 32 << 20;

/// The idle bounce buffers of one device, least recently used first.
#[derive(Clone, Default)]
pub(in crate::gpu) struct PinnedPool(Arc<Mutex<Vec<Pinned>>>);

/// A pinned buffer that goes back to its pool when it is dropped.
pub(in crate::gpu) struct BounceBuffer {
    pinned: Option<Pinned>,
    pool: PinnedPool,
}

impl PinnedPool {
    /// The size of the buffer that holds this many bytes.
    pub fn size_for(bytes: usize) -> usize {
        SIZES.into_iter().find(|&size| size >= bytes).unwrap_or(bytes.next_power_of_two())
    }

    pub fn take(&self, device: &Device, size: usize) -> Result<BounceBuffer, DeviceError> {
        let mut idle = self.0.lock();
        let found = idle.iter().rposition(|pinned| pinned.len() == size).map(|index| idle.remove(index));
        drop(idle);
        let pinned = found.map_or_else(|| Pinned::new(device, size), Ok)?;
        Ok(BounceBuffer { pinned: Some(pinned), pool: self.clone() })
    }

    /// Frees the least recently used buffers, until the rest fit in `KEPT_WHEN_IDLE`.
    pub fn trim(&self) {
        let mut idle = self.0.lock();
        while idle.iter().map(Pinned::len).sum::<usize>() > KEPT_WHEN_IDLE {
            idle.remove(0);
        }
    }
}

impl BounceBuffer {
    pub fn bytes(&mut self) -> &mut [u8] {
        self.pinned().as_mut_slice()
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.pinned.as_ref().map_or(std::ptr::null_mut(), Pinned::as_mut_ptr)
    }

    pub fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("a bounce buffer has its memory until it is dropped")
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        self.pool.0.lock().extend(self.pinned.take());
    }
}

/// Counts the pinned bytes that a rank's calls hold.
#[derive(Clone, Default)]
pub(in crate::gpu) struct PinnedBudget(Arc<AtomicUsize>);

/// Bytes of a budget, which are given back when this is dropped.
pub(super) struct BudgetShare {
    budget: PinnedBudget,
    bytes: usize,
}

impl PinnedBudget {
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.0.load(Relaxed) + bytes <= BUDGET
    }

    /// Takes a share, even if there is no room for it.
    pub(super) fn take(&self, bytes: usize) -> BudgetShare {
        self.0.fetch_add(bytes, Relaxed);
        BudgetShare { budget: self.clone(), bytes }
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

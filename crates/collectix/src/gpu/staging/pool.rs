//! A device's pinned buffers. Freeing one waits for the whole device, so they are used again instead.

use std::sync::Arc;

use collectix_device::{Device, DeviceError, Pinned};
use parking_lot::Mutex;

/// Few sizes, so that what one call leaves suits the next. A tile is at most two rounds of a network.
const SIZES: [usize; 5] = [64 << 10, 256 << 10, 1 << 20, 4 << 20, 8 << 20];
/// What a pool keeps once it is at rest.
const KEPT: usize = 62 << 20;

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Pinned>>>);

/// A pinned buffer that goes back to its pool when dropped, on any thread and with no driver call.
pub(crate) struct Window {
    pinned: Option<Pinned>,
    pool: Pool,
}

impl Pool {
    /// The size of the window for so many bytes.
    pub fn size_for(bytes: usize) -> usize {
        SIZES.into_iter().find(|&size| size >= bytes).unwrap_or(bytes.next_power_of_two())
    }

    pub fn lend(&self, device: &Device, size: usize) -> Result<Window, DeviceError> {
        let mut idle = self.0.lock();
        let found = idle.iter().rposition(|pinned| pinned.len() == size).map(|index| idle.remove(index));
        drop(idle);
        Ok(Window { pinned: Some(found.map_or_else(|| Pinned::new(device, size), Ok)?), pool: self.clone() })
    }

    /// Frees what a burst of simultaneous calls has left beyond the bound, least recently used first.
    pub fn trim(&self) {
        let mut idle = self.0.lock();
        let mut held: usize = idle.iter().map(Pinned::len).sum();
        let is_surplus = |pinned: &mut Pinned| {
            held -= pinned.len();
            held + pinned.len() > KEPT
        };
        let surplus: Vec<Pinned> = idle.extract_if(.., is_surplus).collect();
        drop(idle);
        drop(surplus);
    }
}

impl Window {
    pub fn bytes(&mut self) -> &mut [u8] {
        self.pinned().as_mut_slice()
    }

    pub fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("a window has its buffer until it is dropped")
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.pool.0.lock().extend(self.pinned.take());
    }
}

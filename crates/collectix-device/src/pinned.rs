//! Page-locked host memory, the only kind that a device can copy while the host does something else.
#![allow(unsafe_code)]

use crate::release::ReleaseOnDrop;
use crate::runtime::Handle;
use crate::{Device, DeviceError};

/// Bytes that every device can copy to and from. They are freed in the background.
pub struct Pinned {
    memory: Handle,
    len: usize,
    _owner: ReleaseOnDrop,
}

impl Pinned {
    /// Allocates `bytes` zeros, aligned for any element.
    pub fn new(device: &Device, bytes: usize) -> Result<Self, DeviceError> {
        // Asked for nothing, the runtime returns null, which no slice may start at.
        let memory = device.enter(|runtime| runtime.allocate_pinned(bytes.max(1)))?;
        // SAFETY: the allocation is new, and at least this long.
        unsafe { memory.0.cast::<u8>().write_bytes(0, bytes) };
        // SAFETY: this runs once nothing else has the memory. A failure merely leaks it.
        let free = move |device: &Device| _ = device.enter(|runtime| unsafe { runtime.free_pinned(memory) });
        Ok(Self { memory, len: bytes, _owner: ReleaseOnDrop::new(device, free) })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte. Unlike a slice, it claims nothing about ranges that are being copied.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.0.cast()
    }

    /// All the bytes.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: they are initialised and ours. Whoever queues a copy promises to keep away until it ends.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len) }
    }
}

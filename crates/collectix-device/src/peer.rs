//! Another rank's device memory, opened for this rank's copies and kernels.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::release::ReleaseOnDrop;
use crate::runtime::{Handle, IpcHandle};
use crate::{Device, DeviceBuffer};

impl DeviceBuffer<u8> {
    /// The handle by which another process of this host opens the buffer, if the runtime can share it.
    ///
    /// # Safety
    /// The buffer must be a whole allocation.
    #[doc(hidden)]
    pub unsafe fn export(&self) -> Option<IpcHandle> {
        let sharing = self.device().sharing().filter(|_| !self.is_empty())?;
        // SAFETY: the caller vouches for the address.
        self.device().enter(|_| unsafe { sharing.export(Handle(self.as_ptr().cast())) }).ok()
    }

    /// Opens another process's buffer for `device`, if the runtime can. `owner` is dropped once it is closed.
    ///
    /// # Safety
    /// The handle must be of at least `len` bytes, which stay allocated for as long as `owner` lives.
    #[doc(hidden)]
    pub unsafe fn import(
        device: &Device,
        handle: &IpcHandle,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Option<Self> {
        let sharing = device.sharing()?;
        // SAFETY: the caller vouches for the handle.
        let memory = device.enter(|_| unsafe { sharing.import(handle) }).ok()?;
        let close = move |device: &Device| {
            // SAFETY: this runs once the only buffer over the memory is gone. A failure merely leaks it.
            let _ = device.enter(|_| unsafe { sharing.close_import(memory) });
            drop(owner);
        };
        // SAFETY: the memory stays open until `close` runs.
        Some(unsafe { Self::from_raw(device, memory.0.cast(), len, ReleaseOnDrop::new(device, close)) })
    }

    /// A view of the same bytes for another device of this process, if that device can reach them.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    #[doc(hidden)]
    pub unsafe fn seen_from(self: Arc<Self>, device: &Device) -> Option<Self> {
        if self.device() != device {
            let sharing = device.sharing().filter(|_| device.vendor == self.device().vendor)?;
            device.enter(|_| sharing.enable_peer(self.device().ordinal())).ok()?;
        }
        // SAFETY: all of a process's devices have one address space.
        Some(unsafe { Self::from_raw(device, self.as_ptr(), self.len(), self) })
    }
}

//! The lifetime of a communicator. No method but its drop blocks.
//!
//! ```text
//! create, split ──▶ Busy ◀── launch, split ── Ready ── finalize ──▶ Finalizing
//!                     └──────── poll ───────────▲                       │ poll
//!                                                                       ▼
//! dropped in any other state: aborted                                Finalized: destroyed when dropped
//! ```

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use super::table::{Config, UniqueId, ncclSuccess};
use super::{CclOperation, CommUniqueId, Library, call};
use crate::{Device, DeviceError, Stream};

/// One rank's RCCL or NCCL communicator.
pub struct Communicator {
    library: &'static Library,
    device: Device,
    /// Boxed so that it does not move, because a thread of the library writes it during a split.
    handle: Box<AtomicPtr<c_void>>,
    state: CommState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CommState {
    Busy,
    Ready,
    Finalizing,
    Finalized,
}

impl Communicator {
    /// Starts to join the other holders of `id`.
    pub fn create(
        library: &'static Library,
        device: &Device,
        id: CommUniqueId,
        (rank, size): (usize, usize),
    ) -> Result<Self, DeviceError> {
        let new = Self::without_handle(library, device);
        let (place, id, config) = (new.handle.as_ptr(), UniqueId(id), &mut Config::non_blocking());
        device.enter(|_| {
            call!(library, ncclCommInitRankConfig(place, size as c_int, id, rank as c_int, config))
        })?;
        Ok(new)
    }

    /// Starts to make a communicator of the members with this colour. All must call it, and poll both.
    pub fn split(&mut self, color: i32, key: i32) -> Result<Self, DeviceError> {
        let (parent, new) = (self.begin(CommState::Busy), Self::without_handle(self.library, &self.device));
        let (place, config) = (new.handle.as_ptr(), &mut Config::non_blocking());
        self.device.enter(|_| call!(self.library, ncclCommSplit(parent, color, key, place, config)))?;
        Ok(new)
    }

    /// Starts to queue an operation. It is on the stream only once the communicator is idle again.
    ///
    /// # Safety
    /// The operation's ranges must be on this device, and be left alone until the stream has run it.
    pub unsafe fn launch(&mut self, operation: &CclOperation, stream: &Stream) -> Result<(), DeviceError> {
        let handle = self.begin(CommState::Busy);
        self.device.enter(|_| operation.queue(self.library, handle, stream.as_raw()))
    }

    /// Starts to close the communicator, which needs the other members.
    pub fn finalize(&mut self) -> Result<(), DeviceError> {
        let handle = self.begin(CommState::Finalizing);
        self.device.enter(|_| call!(self.library, ncclCommFinalize(handle)))
    }

    /// Whether the last operation has ended. An error may come from any earlier operation, and is permanent.
    pub fn poll(&mut self) -> Result<bool, DeviceError> {
        let (handle, mut status) = (self.handle.load(Acquire), ncclSuccess);
        if handle.is_null() {
            return Ok(false);
        }
        self.device.enter(|_| {
            call!(self.library, ncclCommGetAsyncError(handle, &mut status))?;
            self.library.check("the communicator", status)
        })?;
        self.state = match self.state {
            _ if status != ncclSuccess => return Ok(false),
            CommState::Busy | CommState::Ready => CommState::Ready,
            CommState::Finalizing | CommState::Finalized => CommState::Finalized,
        };
        Ok(true)
    }

    fn without_handle(library: &'static Library, device: &Device) -> Self {
        Self { library, device: device.clone(), handle: Box::default(), state: CommState::Busy }
    }

    fn begin(&mut self, next: CommState) -> *mut c_void {
        assert_eq!(
            std::mem::replace(&mut self.state, next),
            CommState::Ready,
            "a communicator does one thing at a time"
        );
        self.handle.load(Acquire)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let handle = self.handle.load(Acquire);
        if handle.is_null() {
            // The library may still write the handle, so its box is leaked.
            return std::mem::forget(std::mem::take(&mut self.handle));
        }
        // A failure merely leaks it.
        let _ = self.device.enter(|_| match self.state {
            CommState::Finalized => call!(self.library, ncclCommDestroy(handle)),
            _ => call!(self.library, ncclCommAbort(handle)),
        });
    }
}

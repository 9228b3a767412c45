//! The lifetime of a communicator.
//!
//! Only its drop blocks: that waits for the whole device, and perhaps for the other members. Before NCCL 2.27 a thread
//! can have only one operation in progress, so each communicator needs a thread of its own.
//!
//! ```text
//! create ──▶ Busy ◀── launch ── Ready ── finalize ──▶ Finalizing ── poll ──▶ Finalized
//!              └────── poll ──────▲
//!
//! dropped when Finalized: destroyed        dropped in any other state: aborted
//! ```

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use super::table::{Config, UniqueId, ncclSuccess};
use super::{CclOperation, CommUniqueId, Library, call};
use crate::release::unless_exiting;
use crate::{Device, DeviceError, Stream};

/// One rank's RCCL or NCCL communicator.
pub struct Communicator {
    library: &'static Library,
    device: Device,
    /// Boxed so that it does not move, in case a thread of the library writes it late.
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
        let new = Self { library, device: device.clone(), handle: Box::default(), state: CommState::Busy };
        let (place, id, config) = (new.handle.as_ptr(), UniqueId(id), &mut Config::non_blocking());
        device.enter(|_| {
            call!(library, ncclCommInitRankConfig(place, size as c_int, id, rank as c_int, config))
        })?;
        Ok(new)
    }

    /// Starts to queue an operation. It is on the stream only once the communicator is idle again.
    ///
    /// # Safety
    /// The addresses of the input and the output must be of this device's memory or of pinned memory. Each must have
    /// as many bytes as the operation uses, which must be left alone until the stream has run it.
    pub unsafe fn launch(
        &mut self,
        operation: &CclOperation,
        addresses: [usize; 2],
        stream: &Stream,
    ) -> Result<(), DeviceError> {
        let handle = self.begin(CommState::Busy);
        self.device.enter(|_| operation.queue(self.library, handle, addresses, stream.as_raw()))
    }

    /// Starts to flush the communicator, so that it can be destroyed.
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
        unless_exiting(|| {
            let _ = self.device.enter(|_| match self.state {
                CommState::Finalized => call!(self.library, ncclCommDestroy(handle)),
                _ => call!(self.library, ncclCommAbort(handle)),
            });
        });
    }
}

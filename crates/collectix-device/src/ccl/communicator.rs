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
use super::{CclOperation, Id, Library, call};
use crate::{Device, DeviceError, Stream};

/// One rank's membership of a vendor's group.
pub struct Communicator {
    library: &'static Library,
    device: Device,
    /// A split fills it in from a thread of the library, so it must not move.
    handle: Box<AtomicPtr<c_void>>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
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
        id: Id,
        (rank, size): (usize, usize),
    ) -> Result<Self, DeviceError> {
        let new = Self::unborn(library, device);
        let (place, id, config) = (new.handle.as_ptr(), UniqueId(id), &mut Config::non_blocking());
        device.enter(|_| {
            call!(library, ncclCommInitRankConfig(place, size as c_int, id, rank as c_int, config))
        })?;
        Ok(new)
    }

    /// Starts to make a communicator of the members with this colour. All must call it, and poll both.
    pub fn split(&mut self, color: i32, key: i32) -> Result<Self, DeviceError> {
        let (parent, new) = (self.begin(State::Busy), Self::unborn(self.library, &self.device));
        let (place, config) = (new.handle.as_ptr(), &mut Config::non_blocking());
        self.device.enter(|_| call!(self.library, ncclCommSplit(parent, color, key, place, config)))?;
        Ok(new)
    }

    /// Starts to queue an operation. It is on the stream only once the communicator is idle again.
    ///
    /// # Safety
    /// Its ranges must be on this device, and be left alone until the stream has run it.
    pub unsafe fn launch(&mut self, operation: &CclOperation, stream: &Stream) -> Result<(), DeviceError> {
        let handle = self.begin(State::Busy);
        self.device.enter(|_| operation.queue(self.library, handle, stream.as_raw()))
    }

    /// Starts an orderly end.
    pub fn finalize(&mut self) -> Result<(), DeviceError> {
        let handle = self.begin(State::Finalizing);
        self.device.enter(|_| call!(self.library, ncclCommFinalize(handle)))
    }

    /// Whether what was started has ended. An error may be of any earlier operation, and is final.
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
            State::Busy | State::Ready => State::Ready,
            State::Finalizing | State::Finalized => State::Finalized,
        };
        Ok(true)
    }

    fn unborn(library: &'static Library, device: &Device) -> Self {
        Self { library, device: device.clone(), handle: Box::default(), state: State::Busy }
    }

    fn begin(&mut self, next: State) -> *mut c_void {
        assert_eq!(
            std::mem::replace(&mut self.state, next),
            State::Ready,
            "a communicator does one thing at a time"
        );
        self.handle.load(Acquire)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let handle = self.handle.load(Acquire);
        if handle.is_null() {
            // The library may yet write it.
            return std::mem::forget(std::mem::take(&mut self.handle));
        }
        // A failure merely leaks it.
        let _ = self.device.enter(|_| match self.state {
            State::Finalized => call!(self.library, ncclCommDestroy(handle)),
            _ => call!(self.library, ncclCommAbort(handle)),
        });
    }
}

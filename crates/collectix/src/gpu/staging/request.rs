//! The copies that a call asks the Stream actors for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use actix::Message;
use collectix_device::{Device, DeviceError, Direction, Event};

use super::BounceBuffer;
use crate::gpu::Extent;
use crate::gpu::extent::Cursor;
use crate::gpu::tracker::{DeviceTracker, InFlightGuard};

/// A copy of `len` bytes. Either end may be strided, and only the Stream actor walks the blocks.
pub(super) struct CopyRange {
    pub on_device: Cursor,
    /// The other end: a position in the bounce buffer, or the source of a copy between devices.
    pub other: Cursor,
    pub len: usize,
}

impl CopyRange {
    /// The contiguous pieces, each as its device address, its other end and its length.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (address, device_run) = self.on_device.advanced(done).run();
            let (other, other_run) = self.other.advanced(done).run();
            let len = (self.len - done).min(device_run).min(other_run);
            done += len;
            (len > 0).then_some((address, other, len))
        })
    }
}

/// The copies of a request that one device makes.
pub(super) struct DeviceShare {
    pub device: Device,
    pub copies: Vec<CopyRange>,
}

/// The copies of one tile in one direction. The request visits the actor of each of its devices in turn, and then
/// reports to its call's tracker.
///
/// Its addresses must lie in buffers that the call holds.
#[derive(Message)]
#[rtype(result = "()")]
pub struct CopyRequest {
    guard: InFlightGuard,
    pub(super) tile: usize,
    pub(super) direction: Direction,
    pub(super) shares: VecDeque<DeviceShare>,
    pub(super) buffer: Option<BounceBuffer>,
    /// The size of the bounce buffer that the first actor is to supply, if the request has none.
    pub(super) buffer_size: usize,
    /// No copy starts until all of these are done.
    pub(super) wait_events: Vec<Arc<Event>>,
    /// Set if the whole call has ended once this request's copies have.
    pub(super) ends_call: bool,
}

impl CopyRequest {
    /// A request with no copies yet.
    pub(super) fn new(tracker: &Arc<DeviceTracker>, tile: usize, direction: Direction) -> Self {
        Self {
            guard: InFlightGuard::new(tracker),
            tile,
            direction,
            shares: VecDeque::new(),
            buffer: None,
            buffer_size: 0,
            wait_events: Vec::new(),
            ends_call: false,
        }
    }

    /// A request that waits on `device` for some events. Any copies that it is given go from device to device.
    pub(in crate::gpu) fn after(
        tracker: &Arc<DeviceTracker>,
        device: &Device,
        wait_events: Vec<Arc<Event>>,
    ) -> Self {
        let mut request = Self { wait_events, ..Self::new(tracker, 0, Direction::Across) };
        request.visit(device);
        request
    }

    /// Has the request visit `device`, even if it has nothing to copy there, and returns that device's copies.
    pub(super) fn visit(&mut self, device: &Device) -> &mut Vec<CopyRange> {
        let index = self.shares.iter().position(|share| share.device == *device).unwrap_or_else(|| {
            self.shares.push_back(DeviceShare { device: device.clone(), copies: Vec::new() });
            self.shares.len() - 1
        });
        &mut self.shares[index].copies
    }

    /// Adds copies for the parts of `bytes` that lie on a device. The other end of `bytes` starts at `other`.
    pub(super) fn add(&mut self, extents: &[Extent], bytes: &Range<usize>, other: Cursor) {
        for (extent, part) in Extent::within(extents, bytes) {
            assert!(part.end - extent.bytes.start <= extent.allocated, "a buffer has shrunk during a call");
            self.visit(&extent.device).push(CopyRange {
                on_device: extent.start().advanced(part.start - extent.bytes.start),
                other: other.advanced(part.start - bytes.start),
                len: part.len(),
            });
        }
    }

    pub(super) fn tracker(&self) -> &Arc<DeviceTracker> {
        &self.guard.tracker
    }

    /// The device that the request visits next. A request that is given to a runtime always has one.
    pub fn device(&self) -> &Device {
        &self.shares[0].device
    }

    /// Sends the request to its next device, or ends it if there is none.
    pub(in crate::gpu) fn send(self) {
        if self.shares.is_empty() {
            self.end()
        } else {
            Arc::clone(self.tracker()).gpu.runtime.send_copy(self)
        }
    }

    pub(super) fn end(self) {
        self.guard.end(self.buffer.map(|buffer| (self.tile, buffer)));
    }

    /// Fails the request's call. None of its copies may be running.
    pub fn fail(self, error: &dyn ToString) {
        self.guard.fail(error);
    }

    /// Whether all of the `wait_events` are done.
    pub(super) fn may_start(&mut self) -> Result<bool, DeviceError> {
        while let Some(event) = self.wait_events.last() {
            if !event.is_done()? {
                return Ok(false);
            }
            self.wait_events.pop();
        }
        Ok(true)
    }
}

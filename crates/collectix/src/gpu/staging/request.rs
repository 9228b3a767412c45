//! The copies that a call asks the Stream actors for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use actix::Message;
use collectix_device::{Device, DeviceError, Direction, Event};

use super::BounceBuffer;
use crate::gpu::Extent;
use crate::gpu::extent::{CopyRange, Cursor};
use crate::gpu::tracker::{DeviceTracker, InFlightGuard};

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
        Extent::copies(extents, bytes, other).for_each(|(device, copy)| self.visit(device).push(copy));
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

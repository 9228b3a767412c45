//! Makes the copies of one device. It owns a copy stream for each direction, and the pinned pool.
//!
//! The copier never waits for the device: it learns that a copy has ended by querying an event. A request that must
//! follow the user's work is held back here until that work has ended. Making the copy stream wait instead would hold
//! up the copies of other calls.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use collectix_device::{Device, DeviceError, Direction, Event, Purpose, Stream};
use tracing::Span;

use super::{CopyRequest, PinnedPool};
use crate::gpu::extent::CopyRange;

/// A request whose copies are on a stream, and the event that follows them.
struct PendingCopy {
    request: CopyRequest,
    event: Arc<Event>,
    _span: Span,
}

/// The copies in one direction.
#[derive(Default)]
struct CopyQueue {
    /// Created on first use.
    stream: Option<Stream>,
    pending: VecDeque<PendingCopy>,
}

/// Runs the copy requests of one device. Its owner must keep polling it until it is idle.
pub struct Copier {
    device: Device,
    pool: PinnedPool,
    /// The requests that have not started.
    waiting: Vec<CopyRequest>,
    to_host: CopyQueue,
    to_device: CopyQueue,
    across: CopyQueue,
}

impl Copier {
    /// An idle copier.
    pub fn new(device: Device) -> Self {
        let (pool, waiting, to_host, to_device, across) = Default::default();
        Self { device, pool, waiting, to_host, to_device, across }
    }

    /// Takes a request, which a later poll starts.
    pub fn accept(&mut self, request: CopyRequest) {
        self.waiting.push(request);
    }

    /// Starts the requests that may start, and sends on those that have ended. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        let waiting = self.waiting.len();
        for mut request in std::mem::take(&mut self.waiting) {
            match request.may_start() {
                _ if request.tracker().has_failed() => request.end(),
                Ok(true) => self.start(request),
                Ok(false) => self.waiting.push(request),
                Err(error) => request.fail(&error),
            }
        }
        self.to_host.poll() | self.to_device.poll() | self.across.poll() | (self.waiting.len() < waiting)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
            && [&self.to_host, &self.to_device, &self.across].iter().all(|queue| queue.pending.is_empty())
    }

    /// Frees the extra pinned memory that a burst of calls has left.
    pub(crate) fn trim(&self) {
        self.pool.trim();
    }

    fn start(&mut self, mut request: CopyRequest) {
        if request.buffer.is_none() && request.direction != Direction::Across {
            match self.pool.take(&self.device, request.buffer_size) {
                Ok(buffer) => request.buffer = Some(buffer),
                Err(error) => return request.fail(&error),
            }
        }
        let copies = request.shares.pop_front().map(|share| share.copies).unwrap_or_default();
        if copies.is_empty() {
            return request.send();
        }
        let (queue, direction) = match request.direction {
            Direction::ToHost => (&mut self.to_host, "to_host"),
            Direction::ToDevice => (&mut self.to_device, "to_device"),
            Direction::Across => (&mut self.across, "across"),
        };
        let (rank, tile) = (request.tracker().gpu.rank, request.tile);
        let _span = tracing::trace_span!(target: "collectix", "copy", rank, tile, direction);
        match queue.enqueue(&self.device, &mut request, &copies) {
            Ok(event) => {
                if request.ends_call {
                    request.tracker().note_end(&event);
                }
                queue.pending.push_back(PendingCopy { request, event, _span });
            }
            Err(error) => queue.abort(request, &error),
        }
    }
}

impl CopyQueue {
    /// Puts a request's copies on the stream, and returns the event that follows them.
    fn enqueue(
        &mut self,
        device: &Device,
        request: &mut CopyRequest,
        copies: &[CopyRange],
    ) -> Result<Arc<Event>, DeviceError> {
        let stream = self.stream.take().map_or_else(|| Stream::for_purpose(device, Purpose::Copies), Ok)?;
        let stream = self.stream.insert(stream);
        let (direction, pinned) =
            (request.direction, request.buffer.as_mut().map(|buffer| &*buffer.pinned()));
        for (device_address, other, len) in copies.iter().flat_map(CopyRange::pieces) {
            let other = pinned.map_or(with_exposed_provenance_mut(other), |pinned| {
                assert!(other + len <= pinned.len(), "a tile fits its bounce buffer");
                pinned.as_mut_ptr().wrapping_add(other)
            });
            let device = with_exposed_provenance_mut(device_address);
            let (target, source) =
                if direction == Direction::ToHost { (other, device) } else { (device, other) };
            // SAFETY: until the request ends, it owns the bounce buffer, and its guard keeps the device buffer from
            // being freed or returned. It ends only after its event is done or its stream has drained.
            unsafe { stream.copy(target, source, len, direction)? };
        }
        Event::after(stream).map(Arc::new)
    }

    /// Sends on the requests whose copies have ended, and returns whether there were any.
    fn poll(&mut self) -> bool {
        let before = self.pending.len();
        while let Some(copy) = self.pending.pop_front() {
            match copy.event.is_done() {
                Ok(true) => copy.request.send(),
                Ok(false) => {
                    self.pending.push_front(copy);
                    break;
                }
                Err(error) => self.abort(copy.request, &error),
            }
        }
        self.pending.len() < before
    }

    /// Fails a request that may already have copies on the stream.
    fn abort(&self, request: CopyRequest, error: &DeviceError) {
        // The call and its peers are told first, in case the stream never drains.
        request.tracker().fail(error);
        if self.stream.as_ref().is_none_or(Stream::drain) {
            request.end();
        } else {
            // The copies may still be running, so the bounce buffer and the call's buffers are leaked.
            std::mem::forget(request);
        }
    }
}

//! Events. HIP's remember the stream that recorded them and consult it later, which CUDA's do not.

use std::sync::Arc;

use super::{Stream, StreamTable};
use crate::capture::Capture;
use crate::error::{HipError, HipResult, broken, require};
use crate::gpu::Gpu;
use crate::machine::is_cuda_call;
use crate::queue::Done;
use crate::work::StreamOp;

pub struct Event {
    pub gpu: &'static Gpu,
    pub recorded: Option<Done>,
    /// The capture in which it was last recorded, if any.
    capture: Option<Arc<Capture>>,
    /// The stream on which HIP last recorded it.
    consulted: Option<Stream>,
}

impl Event {
    pub fn is_pending(&self) -> bool {
        self.recorded.as_ref().is_some_and(|done| !done.has_come())
    }
}

impl StreamTable {
    pub fn create_event(&mut self, gpu: &'static Gpu) -> usize {
        gpu.make_context();
        let handle = self.new_handle();
        self.events.insert(handle, Event { gpu, recorded: None, capture: None, consulted: None });
        handle
    }

    pub fn destroy_event(&mut self, handle: usize) {
        require(self.events.remove(&handle).is_some(), "only a live event may be destroyed");
    }

    pub fn event(&mut self, handle: usize) -> &mut Event {
        self.events.get_mut(&handle).unwrap_or_else(|| broken("an event must be alive to be used"))
    }

    pub fn record(&mut self, handle: usize, stream: Stream) {
        let event = self.event(handle);
        require(
            event.gpu.ordinal == stream.gpu.ordinal,
            "an event must be recorded on a stream of its own device",
        );
        require(!event.is_pending(), "an event may not be recorded again while it is pending");
        self.event(handle).recorded = Some(self.submit(stream, StreamOp::Marker, None));
        self.event(handle).capture = self.capture(stream);
        self.event(handle).consulted = (!is_cuda_call()).then_some(stream);
    }

    /// Makes `stream` wait for the event. If the event was recorded in a capture, the stream joins that capture.
    pub fn wait_for_event(&mut self, stream: Stream, handle: usize) -> HipResult {
        let event = self.event(handle);
        let (recorded, captured) = (event.recorded.clone(), event.capture.clone());
        if captured.is_none() && self.recorders_capture(handle).is_some() {
            return Err(HipError::StreamCaptureIsolation);
        }
        match (self.capture(stream), captured) {
            (None, None) => _ = self.submit(stream, StreamOp::Marker, recorded),
            (None, Some(capture)) if self.captures(stream.gpu).any(|live| Arc::ptr_eq(live, &capture)) => {
                self.queue(stream).capture = Some(capture);
            }
            (None, Some(_)) => return Err(HipError::InvalidValue),
            (Some(own), Some(other)) if !Arc::ptr_eq(&own, &other) => {
                return Err(own.invalidate(HipError::StreamCaptureMerge));
            }
            (Some(own), None) if recorded.is_some() => {
                return Err(own.invalidate(HipError::StreamCaptureIsolation));
            }
            (Some(_), _) => {}
        }
        Ok(())
    }

    /// What the host waits for when it queries the event or synchronizes with it.
    pub fn inspect_event(&mut self, handle: usize) -> HipResult<(&'static Gpu, Option<Done>)> {
        if let Some(stream) = self.event(handle).consulted {
            require(
                self.streams.contains_key(&stream.key),
                "HIP may not be asked about an event whose recording stream was destroyed",
            );
        }
        let capture = self.recorders_capture(handle);
        let event = self.event(handle);
        match event.capture.clone().or(capture) {
            Some(capture) => Err(capture.invalidate(HipError::CapturedEvent)),
            None => Ok((event.gpu, event.recorded.clone())),
        }
    }

    /// On HIP, the capture that the event's stream is in now, even if it began after the event was recorded.
    fn recorders_capture(&mut self, handle: usize) -> Option<Arc<Capture>> {
        let stream = self.event(handle).consulted?;
        self.streams.get(&stream.key)?.capture.clone()
    }
}

//! The live streams and events, and what each new piece of work must wait for.
//!
//! No handle is given out twice, so a stale one is always caught. Nothing here blocks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use crate::capture::{Capture, CaptureMode};
use crate::error::{HipError, HipResult, broken, require};
use crate::gpu::Gpu;
use crate::queue::{Done, Queue};
use crate::work::StreamOp;

/// Handles below this name null streams, each by the ordinal of its device.
const FIRST_HANDLE: usize = 1 << 20;

pub struct StreamTable {
    seed: u64,
    handles: usize,
    streams: HashMap<usize, Queue>,
    events: HashMap<usize, Event>,
}

pub struct Event {
    pub gpu: &'static Gpu,
    pub recorded: Option<Done>,
    /// The capture in which it was last recorded, if any.
    pub capture: Option<Arc<Capture>>,
}

impl Event {
    pub fn is_pending(&self) -> bool {
        self.recorded.as_ref().is_some_and(|done| done.get().is_none())
    }
}

/// A stream that was alive when it was looked up.
#[derive(Clone, Copy)]
pub struct Stream {
    key: usize,
    pub gpu: &'static Gpu,
}

impl StreamTable {
    pub fn new(seed: u64) -> Self {
        Self { seed, handles: FIRST_HANDLE, streams: HashMap::new(), events: HashMap::new() }
    }

    fn new_handle(&mut self) -> usize {
        self.handles += 16;
        self.handles
    }

    pub fn create_stream(&mut self, gpu: &'static Gpu, blocking: bool) -> usize {
        let handle = self.new_handle();
        self.streams.insert(handle, Queue::start(gpu, blocking, self.seed ^ handle as u64));
        handle
    }

    /// Returns what is set when the work that is still on the stream has ended.
    pub fn destroy_stream(&mut self, handle: usize) -> Done {
        let queue = (handle >= FIRST_HANDLE).then(|| self.streams.remove(&handle)).flatten();
        queue.unwrap_or_else(|| broken("only a live stream may be destroyed")).tail
    }

    pub fn stream(&mut self, handle: usize, current: &'static Gpu) -> Stream {
        if handle == 0 {
            let key = current.ordinal;
            self.streams.entry(key).or_insert_with(|| Queue::start(current, true, self.seed ^ key as u64));
            return Stream { key, gpu: current };
        }
        let queue = self.streams.get(&handle).filter(|_| handle >= FIRST_HANDLE);
        Stream { key: handle, gpu: queue.unwrap_or_else(|| dead_stream()).gpu }
    }

    /// The ends of the work that comes before anything new on `stream`.
    pub fn ahead(&self, stream: Stream) -> Vec<Done> {
        let is_null = |key| key < FIRST_HANDLE;
        let blocking = self.streams.get(&stream.key).unwrap_or_else(|| dead_stream()).blocking;
        self.tails(stream.gpu, |key, other| {
            key == stream.key || blocking && other.blocking && (is_null(key) || is_null(stream.key))
        })
    }

    /// The ends of all the work on `gpu`.
    pub fn everything(&self, gpu: &Gpu) -> Vec<Done> {
        self.tails(gpu, |_, _| true)
    }

    fn tails(&self, gpu: &Gpu, wanted: impl Fn(usize, &Queue) -> bool) -> Vec<Done> {
        let queues = self
            .streams
            .iter()
            .filter(|&(&key, queue)| queue.gpu.ordinal == gpu.ordinal && wanted(key, queue));
        queues.map(|(_, queue)| queue.tail.clone()).collect()
    }

    pub fn submit(&mut self, stream: Stream, work: StreamOp, also_after: Option<Done>) -> Done {
        if self.capture(stream).is_some() {
            return Arc::new(Instant::now().into());
        }
        let mut after = self.ahead(stream);
        after.extend(also_after);
        self.streams.get_mut(&stream.key).unwrap_or_else(|| dead_stream()).push(work, after)
    }

    pub fn create_event(&mut self, gpu: &'static Gpu) -> usize {
        let handle = self.new_handle();
        self.events.insert(handle, Event { gpu, recorded: None, capture: None });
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
    }

    /// Makes `stream` wait for the event. If the event was recorded in a capture, the stream joins that capture.
    pub fn wait_for_event(&mut self, stream: Stream, handle: usize) -> HipResult {
        let event = self.event(handle);
        let (recorded, captured) = (event.recorded.clone(), event.capture.clone());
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

    fn queue(&mut self, stream: Stream) -> &mut Queue {
        self.streams.get_mut(&stream.key).unwrap_or_else(|| dead_stream())
    }

    pub fn capture(&mut self, stream: Stream) -> Option<Arc<Capture>> {
        self.queue(stream).capture.clone()
    }

    /// The captures that are under way on `gpu`.
    pub fn captures(&self, gpu: &Gpu) -> impl Iterator<Item = &Arc<Capture>> {
        self.streams
            .values()
            .filter(|queue| queue.gpu.ordinal == gpu.ordinal)
            .flat_map(|queue| &queue.capture)
    }

    /// If `stream` is the null stream, the capture of a blocking stream that it would have to wait for.
    pub fn implicit_capture(&self, stream: Stream) -> Option<&Arc<Capture>> {
        let queues = (stream.key < FIRST_HANDLE).then(|| self.streams.values())?;
        queues
            .filter(|queue| queue.blocking && queue.gpu.ordinal == stream.gpu.ordinal)
            .find_map(|queue| queue.capture.as_ref())
    }

    pub fn begin_capture(&mut self, stream: Stream, mode: CaptureMode) -> HipResult {
        if stream.key < FIRST_HANDLE {
            return Err(HipError::StreamCaptureUnsupported);
        }
        if self.capture(stream).is_some() {
            return Err(HipError::IllegalState);
        }
        self.queue(stream).capture = Some(Arc::new(Capture::begin(stream.key, mode)));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Stream) -> HipResult {
        let capture = self.capture(stream).ok_or(HipError::IllegalState)?;
        if capture.origin != stream.key {
            return Err(capture.invalidate(HipError::StreamCaptureUnmatched));
        }
        for queue in self.streams.values_mut() {
            queue.capture.take_if(|joined| Arc::ptr_eq(joined, &capture));
        }
        if capture.is_invalidated() { Err(HipError::StreamCaptureInvalidated) } else { Ok(()) }
    }

    /// Fails, and invalidates them, if captures on `gpu` forbid this thread to make an unsafe call.
    pub fn check_unsafe_call(&self, gpu: &Gpu) -> HipResult {
        let spoiled = self.captures(gpu).filter(|capture| capture.restricts_this_thread());
        spoiled.fold(Ok(()), |_, capture| Err(capture.invalidate(HipError::StreamCaptureUnsupported)))
    }
}

fn dead_stream() -> ! {
    broken("a stream must be alive to be used")
}

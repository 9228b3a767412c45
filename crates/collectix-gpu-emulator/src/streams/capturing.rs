//! Which streams are capturing, and the calls that this forbids.

use std::sync::Arc;

use super::{FIRST_HANDLE, Stream, StreamTable};
use crate::capture::{Capture, CaptureMode};
use crate::error::{HipError, HipResult};
use crate::gpu::Gpu;

impl StreamTable {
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
        spoiled
            .map(|capture| capture.invalidate(HipError::StreamCaptureUnsupported))
            .last()
            .map_or(Ok(()), Err)
    }

    /// Fails with `error`, and invalidates them, if there are captures on `gpu`. No capture mode excuses the call.
    pub fn check_no_capture(&self, gpu: &Gpu, error: HipError) -> HipResult {
        self.captures(gpu).map(|capture| capture.invalidate(error)).last().map_or(Ok(()), Err)
    }
}

//! The start and end of a stream capture, and a thread's capture mode.
#![allow(unsafe_code)]

use std::ffi::c_uint;

use super::{Out, Status, call, put};
use crate::capture::{CaptureMode, THREAD_MODE};
use crate::error::{HipError, HipResult};
use crate::machine::machine;

/// What stands for every graph.
const GRAPH: usize = 1;

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: usize, mode: c_uint) -> Status {
    call("hipStreamBeginCapture", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        machine()
            .streams
            .lock()
            .begin_capture(stream, CaptureMode::from_repr(mode).ok_or(HipError::InvalidValue)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    call("hipStreamEndCapture", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        machine().streams.lock().end_capture(stream)?;
        put(graph, GRAPH)
    })
}

/// The status is 0 for no capture, 1 for an active one and 2 for one that has been invalidated.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamIsCapturing(stream: usize, status: Out<c_uint>) -> Status {
    call("hipStreamIsCapturing", |gpu| {
        let mut streams = machine().streams.lock();
        let stream = streams.stream(stream, gpu);
        if streams.implicit_capture(stream).is_some() {
            return Err(HipError::StreamCaptureImplicit);
        }
        put(status, streams.capture(stream).map_or(0, |capture| 1 + c_uint::from(capture.is_invalidated())))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipThreadExchangeStreamCaptureMode(mode: Option<&mut c_uint>) -> Status {
    call("hipThreadExchangeStreamCaptureMode", |_| exchange_mode(mode))
}

pub fn exchange_mode(mode: Option<&mut c_uint>) -> HipResult {
    let mode = mode.ok_or(HipError::InvalidValue)?;
    *mode = THREAD_MODE.replace(CaptureMode::from_repr(*mode).ok_or(HipError::InvalidValue)?) as c_uint;
    Ok(())
}

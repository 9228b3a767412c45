//! Streams and events.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Out, Status, call, call_outside_capture, put};
use crate::error::{HipError, HipResult, broken};
use crate::gpu::Gpu;
use crate::machine::{machine, stall_for, wait_for};
use crate::queue::Done;
use crate::work::{Flag, StreamOp};

const NON_BLOCKING: c_uint = 1;

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreate(stream: Out<usize>) -> Status {
    call("hipStreamCreate", |gpu| put(stream, create(gpu, 0, 0)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithFlags(stream: Out<usize>, flags: c_uint) -> Status {
    call("hipStreamCreateWithFlags", |gpu| put(stream, create(gpu, flags, 0)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithPriority(stream: Out<usize>, flags: c_uint, priority: c_int) -> Status {
    call("hipStreamCreateWithPriority", |gpu| put(stream, create(gpu, flags, priority)?))
}

/// A lower number is a higher priority. Either place may be null.
#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Status {
    report_priorities([(least, 1), (greatest, -1)])
}

pub fn report_priorities(ends: [(Out<c_int>, c_int); 2]) -> Status {
    call("hipDeviceGetStreamPriorityRange", |_| {
        ends.into_iter().for_each(|(place, priority)| _ = put(place, priority));
        Ok(())
    })
}

fn create(gpu: &'static Gpu, flags: c_uint, priority: c_int) -> HipResult<usize> {
    gpu.faults.health()?;
    Ok(machine().streams.lock().create_stream(gpu, flags & NON_BLOCKING == 0, priority))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: usize) -> Status {
    call("hipStreamDestroy", |gpu| {
        let rest = machine().streams.lock().destroy_stream(stream);
        stall_for(gpu, &[rest])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetDevice(stream: usize, device: Out<c_int>) -> Status {
    call("hipStreamGetDevice", |gpu| {
        put(device, machine().streams.lock().stream(stream, gpu).gpu.ordinal as c_int)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(stream: usize) -> Status {
    call_outside_capture("hipStreamSynchronize", |current| {
        let (gpu, work) = queued_on(stream, current)?;
        wait_for(gpu, work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: usize) -> Status {
    call_outside_capture("hipStreamQuery", |current| {
        let (gpu, work) = queued_on(stream, current)?;
        query(gpu, &work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) -> Status {
    call("hipStreamWaitEvent", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        if gpu.ignores_waits.load(Relaxed) {
            return Ok(());
        }
        machine().streams.lock().wait_for_event(stream, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitValue32(
    stream: usize,
    flag: usize,
    value: u32,
    flags: c_uint,
    mask: u32,
) -> Status {
    wait_for_value(stream, flag, flags, move |stored| stored & mask >= value)
}

/// Only the comparison "at least" is emulated, which is 0 in `flags`.
pub fn wait_for_value(
    stream: usize,
    flag: usize,
    flags: c_uint,
    is_reached: impl Fn(u32) -> bool + Send + Sync + 'static,
) -> Status {
    call("hipStreamWaitValue32", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        if flags != 0 {
            return Err(HipError::NotSupported);
        }
        let word = machine()
            .pinned
            .find(flag, 4)
            .filter(|word| flag.is_multiple_of(4) && word.block.is_pinned_for(gpu.ordinal));
        let word =
            word.unwrap_or_else(|| broken("a flag must be aligned, and pinned for the stream's device"));
        let wait = StreamOp::WaitValue(Arc::new(Flag { word, is_reached: Box::new(is_reached) }));
        machine().streams.lock().submit(stream, wait, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreateWithFlags(event: Out<usize>, _flags: c_uint) -> Status {
    call("hipEventCreateWithFlags", |gpu| {
        gpu.faults.health()?;
        put(event, machine().streams.lock().create_event(gpu))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventDestroy(event: usize) -> Status {
    call("hipEventDestroy", |gpu| {
        machine().streams.lock().destroy_event(event);
        gpu.faults.health()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: usize, stream: usize) -> Status {
    call("hipEventRecord", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        machine().streams.lock().record(event, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventQuery(event: usize) -> Status {
    call_outside_capture("hipEventQuery", |_| {
        let (gpu, work) = machine().streams.lock().inspect_event(event)?;
        query(gpu, work.as_slice())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventSynchronize(event: usize) -> Status {
    call_outside_capture("hipEventSynchronize", |_| {
        let (gpu, work) = machine().streams.lock().inspect_event(event)?;
        wait_for(gpu, work)
    })
}

/// What the host would wait for. It may not ask about a capturing stream, in any capture mode.
fn queued_on(stream: usize, current: &'static Gpu) -> HipResult<(&'static Gpu, Vec<Done>)> {
    let mut order = machine().streams.lock();
    let stream = order.stream(stream, current);
    match order.capture(stream) {
        Some(capture) => Err(capture.invalidate(HipError::StreamCaptureUnsupported)),
        None => Ok((stream.gpu, order.ahead(stream))),
    }
}

/// A failure is reported at once, while other work may still be running.
fn query(gpu: &Gpu, work: &[Done]) -> HipResult {
    // The work is queried first. Otherwise work that a failure has just cut short would look finished.
    let is_done = work.iter().all(|done| done.has_come());
    gpu.faults.health()?;
    is_done.then(|| machine().host_saw(work)).ok_or(HipError::NotReady)
}

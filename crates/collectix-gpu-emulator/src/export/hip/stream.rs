//! Streams and events.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering::Relaxed;

use super::{Out, Status, call, put};
use crate::error::{HipError, HipResult};
use crate::gpu::Gpu;
use crate::machine::{machine, wait_for};
use crate::queue::Done;
use crate::work::StreamOp;

const NON_BLOCKING: c_uint = 1;

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreate(stream: Out<usize>) -> Status {
    call("hipStreamCreate", |gpu| put(stream, create(gpu, 0)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithFlags(stream: Out<usize>, flags: c_uint) -> Status {
    call("hipStreamCreateWithFlags", |gpu| put(stream, create(gpu, flags)?))
}

fn create(gpu: &'static Gpu, flags: c_uint) -> HipResult<usize> {
    gpu.faults.health()?;
    Ok(machine().streams.lock().create_stream(gpu, flags & NON_BLOCKING == 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: usize) -> Status {
    call("hipStreamDestroy", |gpu| {
        let rest = machine().streams.lock().destroy_stream(stream);
        wait_for(gpu, [rest])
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
    call("hipStreamSynchronize", |current| {
        let (gpu, work) = queued_on(stream, current);
        wait_for(gpu, work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: usize) -> Status {
    call("hipStreamQuery", |current| {
        let (gpu, work) = queued_on(stream, current);
        query(gpu, work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) -> Status {
    call("hipStreamWaitEvent", |gpu| {
        let stream = machine().working_stream(stream, gpu)?;
        let (_, recorded) = recorded_in(event);
        if !gpu.ignores_waits.load(Relaxed) {
            machine().streams.lock().submit(stream, StreamOp::Marker, recorded);
        }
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
    call("hipEventQuery", |_| {
        let (gpu, work) = recorded_in(event);
        query(gpu, work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventSynchronize(event: usize) -> Status {
    call("hipEventSynchronize", |_| {
        let (gpu, work) = recorded_in(event);
        wait_for(gpu, work)
    })
}

fn queued_on(stream: usize, current: &'static Gpu) -> (&'static Gpu, Vec<Done>) {
    let mut order = machine().streams.lock();
    let stream = order.stream(stream, current);
    (stream.gpu, order.ahead(stream))
}

fn recorded_in(event: usize) -> (&'static Gpu, Option<Done>) {
    let mut order = machine().streams.lock();
    let event = order.event(event);
    (event.gpu, event.recorded.clone())
}

/// A failure is reported at once, while other work may still be running.
fn query(gpu: &Gpu, work: impl IntoIterator<Item = Done>) -> HipResult {
    // The work is queried first. Otherwise work that a failure has just cut short would look finished.
    let done = work.into_iter().all(|done| done.get().is_some());
    gpu.faults.health()?;
    if done { Ok(()) } else { Err(HipError::NotReady) }
}

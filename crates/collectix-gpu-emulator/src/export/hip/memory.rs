//! Allocations and copies.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use collectix_device::Direction;

use super::{Out, Status, call, call_outside_capture, put};
use crate::error::{HipError, HipResult, require};
use crate::gpu::Gpu;
use crate::machine::{is_cuda_call, machine, stall_for, wait_for};
use crate::memory::Block;
use crate::queue::Done;
use crate::work::{Memcpy, StreamOp};

const PORTABLE: c_uint = 1;

#[unsafe(no_mangle)]
pub extern "C" fn hipMalloc(address: Out<usize>, len: usize) -> Status {
    call_outside_capture("hipMalloc", |gpu| {
        gpu.make_context();
        gpu.faults.health()?;
        put(address, if len == 0 { 0 } else { machine().memory.insert(Block::on_device(gpu.ordinal, len)?) })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipFree(address: usize) -> Status {
    call_outside_capture("hipFree", |_| {
        if address == 0 {
            return Ok(());
        }
        let block = machine().memory.remove(address);
        block.storage().end(false);
        let gpu = &machine().gpus[block.device];
        stall_for(gpu, &machine().begin_device_wait(gpu))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostMalloc(address: Out<usize>, len: usize, flags: c_uint) -> Status {
    call_outside_capture("hipHostMalloc", |gpu| {
        gpu.make_context();
        gpu.faults.health()?;
        if len == 0 {
            return put(address, 0);
        }
        let block = Block::pinned(gpu.ordinal, len, flags & PORTABLE != 0)?;
        gpu.pin(len);
        put(address, machine().pinned.insert(block))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostFree(address: usize) -> Status {
    call_outside_capture("hipHostFree", |_| {
        if address == 0 {
            return Ok(());
        }
        let block = machine().pinned.remove(address);
        let gpu = &machine().gpus[block.device];
        gpu.usage.lock().pinned -= block.len;
        stall_for(gpu, &machine().begin_device_wait(gpu))
    })
}

#[repr(C)]
#[derive(Default)]
pub struct PointerAttributes {
    /// 0 is unregistered, 1 host and 2 device.
    kind: c_uint,
    device: c_int,
    device_pointer: usize,
    host_pointer: usize,
    is_managed: c_int,
    flags: c_uint,
}

#[unsafe(no_mangle)]
pub extern "C" fn hipPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) -> Status {
    call("hipPointerGetAttributes", |_| {
        let known = |kind, device: usize, host_pointer| PointerAttributes {
            kind,
            device: device as c_int,
            device_pointer: address,
            host_pointer,
            ..PointerAttributes::default()
        };
        let on_device = machine().memory.find(address, 0).map(|span| known(2, span.block.device, 0));
        let pinned = machine().pinned.find(address, 0).map(|span| known(1, span.block.device, address));
        put(attributes, on_device.or(pinned).unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy(target: usize, source: usize, len: usize, kind: c_uint) -> Status {
    call_outside_capture("hipMemcpy", |gpu| {
        check_synchronous_call(gpu)?;
        // SAFETY: the caller's memory is valid during the call, which waits for the copy.
        wait_for(gpu, unsafe { copy(gpu, target, source, len, kind, None) }?)
    })
}

/// HIP forbids a synchronous copy or fill during any capture, even to a thread in relaxed mode.
fn check_synchronous_call(gpu: &Gpu) -> HipResult {
    if is_cuda_call() {
        return Ok(());
    }
    machine().streams.lock().check_no_capture(gpu, HipError::StreamCaptureImplicit)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpyAsync(
    target: usize,
    source: usize,
    len: usize,
    kind: c_uint,
    stream: usize,
) -> Status {
    // SAFETY: there is a stream.
    call("hipMemcpyAsync", |gpu| unsafe { copy(gpu, target, source, len, kind, Some(stream)) }.map(drop))
}

/// # Safety
///
/// With no `stream` the host's memory need not be pinned, and must then stay valid until the copy is done.
unsafe fn copy(
    gpu: &'static Gpu,
    target: usize,
    source: usize,
    len: usize,
    kind: c_uint,
    stream: Option<usize>,
) -> HipResult<Option<Done>> {
    let machine = machine();
    let queue = machine.working_stream(stream.unwrap_or(0), gpu)?;
    let is_on_device = |address| machine.memory.find(address, 0).is_some();
    let (direction, device, host) = match (kind, is_on_device(target), is_on_device(source)) {
        (1, ..) | (4, true, false) => (Direction::ToDevice, target, source),
        (2, ..) | (4, false, _) => (Direction::ToHost, source, target),
        (3 | 4, ..) => {
            let [target, source] = [target, source].map(|address| machine.span_on(gpu, address, len));
            return Ok(Some(machine.streams.lock().submit(queue, StreamOp::Across { target, source }, None)));
        }
        _ => return Err(HipError::NotSupported),
    };
    if len == 0 {
        return Ok(None);
    }
    require(!is_on_device(host), "the direction of a copy must match its addresses");
    let device = machine.span_on(gpu, device, len);
    let pinned = machine.pinned.find(host, len);
    require(
        stream.is_none() || pinned.as_ref().is_some_and(|span| span.block.is_pinned_for(gpu.ordinal)),
        "an asynchronous copy needs host memory that is pinned for its device",
    );
    // SAFETY: the host's memory is pinned, or the caller vouches for it.
    let transfer = unsafe { Memcpy::new(direction, device, host, pinned) };
    Ok(Some(machine.streams.lock().submit(queue, StreamOp::Copy(transfer), None)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemset(target: usize, value: c_int, len: usize) -> Status {
    call_outside_capture("hipMemset", |gpu| {
        check_synchronous_call(gpu)?;
        wait_for(gpu, set(gpu, target, value, len, 0)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemsetAsync(target: usize, value: c_int, len: usize, stream: usize) -> Status {
    call("hipMemsetAsync", |gpu| set(gpu, target, value, len, stream).map(drop))
}

fn set(gpu: &'static Gpu, target: usize, value: c_int, len: usize, stream: usize) -> HipResult<Option<Done>> {
    let stream = machine().working_stream(stream, gpu)?;
    Ok((len > 0).then(|| {
        let target = machine().span_on(gpu, target, len);
        let fill = StreamOp::Fill { target, pattern: vec![value as u8], delay: Duration::ZERO };
        machine().streams.lock().submit(stream, fill, None)
    }))
}

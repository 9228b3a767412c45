//! The CUDA driver's functions, on the same machine. Call counts and injected faults use HIP's names for
//! them. CUDA and HIP give their errors the same numbers.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_int, c_uint};

use super::hip::capture::*;
use super::hip::device::*;
use super::hip::memory::*;
use super::hip::sharing::*;
use super::hip::stream::*;
use super::hip::{Out, Status, put};
use crate::error::{HipResult, require};
use crate::machine::{CURRENT, IS_CUDA_CALL, machine};

const INVALID_CONTEXT: Status = 201;
/// `hipMemcpyDefault`, for a copy that goes by its addresses.
const ANY_WAY: c_uint = 4;

thread_local! {
    /// A context is its device's ordinal plus one.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn status(outcome: HipResult) -> Status {
    outcome.map_or_else(|error| error as Status, |()| 0)
}

fn in_context(call: impl FnOnce() -> Status) -> Status {
    let Some(context) = CONTEXTS.with_borrow(|contexts| contexts.last().copied()) else {
        return INVALID_CONTEXT;
    };
    let previous = CURRENT.replace(context - 1);
    IS_CUDA_CALL.set(true);
    let status = call();
    IS_CUDA_CALL.set(false);
    CURRENT.set(previous);
    status
}

macro_rules! functions {
    ($wrap:expr; $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: each has the conditions of the function that it stands for.
            $wrap(|| unsafe { $body })
        }
    )*};
}

fn anywhere(call: impl FnOnce() -> Status) -> Status {
    call()
}

functions! { anywhere;
    cuInit(flags: c_uint) => hipInit(flags);
    cuDriverGetVersion(version: Out<c_int>) => status(put(version, 12080));
    cuDeviceGetCount(count: Out<c_int>) => hipGetDeviceCount(count);
    cuDeviceGet(device: Out<c_int>, ordinal: c_int) => hipDeviceGet(device, ordinal);
    cuDeviceGetName(name: *mut u8, len: c_int, device: c_int) => hipDeviceGetName(name, len, device);
    cuDeviceGetPCIBusId(id: *mut u8, len: c_int, device: c_int) => hipDeviceGetPCIBusId(id, len, device);
    cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) => hipDeviceTotalMem(bytes, device);
    cuDeviceGetAttribute(value: Out<c_int>, _attribute: c_uint, _device: c_int) => status(put(value, 0));
    cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) => status(existing(device).and_then(|ordinal| {
        machine().gpus[ordinal].make_context();
        put(context, ordinal + 1)
    }));
    cuDevicePrimaryCtxRelease_v2(device: c_int) => status(existing(device).map(drop));
    cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_uint>) => status(exchange_mode(mode));
    cuCtxGetCurrent(context: Out<usize>) => status(put(context, CONTEXTS.with_borrow(|all| all.last().map_or(0, |top| *top))));
    cuCtxSetCurrent(context: usize) => CONTEXTS.with_borrow_mut(|all| {
        all.pop();
        all.extend((context > 0).then_some(context));
        0
    });
    cuCtxPushCurrent_v2(context: usize) => {
        require((1..=machine().gpus.len()).contains(&context), "only a context that was retained may be pushed");
        CONTEXTS.with_borrow_mut(|all| all.push(context));
        0
    };
    cuCtxPopCurrent_v2(context: Out<usize>) => CONTEXTS.with_borrow_mut(Vec::pop).map_or(INVALID_CONTEXT, |top| status(put(context, top)));
}

functions! { in_context;
    cuCtxSynchronize() => hipDeviceSynchronize();
    cuCtxEnablePeerAccess(peer: usize, flags: c_uint) => hipDeviceEnablePeerAccess(peer as c_int - 1, flags);
    cuIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) => hipIpcGetMemHandle(handle, address);
    cuIpcOpenMemHandle_v2(address: Out<usize>, handle: IpcHandle, flags: c_uint) => hipIpcOpenMemHandle(address, handle, flags);
    cuIpcCloseMemHandle(address: usize) => hipIpcCloseMemHandle(address);

    cuMemAlloc_v2(address: Out<usize>, len: usize) => hipMalloc(address, len);
    cuMemFree_v2(address: usize) => hipFree(address);
    cuMemHostAlloc(address: Out<usize>, len: usize, flags: c_uint) => hipHostMalloc(address, len, flags);
    cuMemFreeHost(address: usize) => hipHostFree(address);
    cuMemcpy(target: usize, source: usize, len: usize) => hipMemcpy(target, source, len, ANY_WAY);
    cuMemcpyAsync(target: usize, source: usize, len: usize, stream: usize) => hipMemcpyAsync(target, source, len, ANY_WAY, stream);
    cuMemsetD8Async(target: usize, value: u8, len: usize, stream: usize) => hipMemsetAsync(target, value.into(), len, stream);

    cuStreamCreate(stream: Out<usize>, flags: c_uint) => hipStreamCreateWithFlags(stream, flags);
    cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) => report_priorities([(least, 0), (greatest, -5)]);
    cuStreamCreateWithPriority(stream: Out<usize>, flags: c_uint, priority: c_int) => hipStreamCreateWithPriority(stream, flags, priority);
    cuStreamDestroy_v2(stream: usize) => hipStreamDestroy(stream);
    cuStreamSynchronize(stream: usize) => hipStreamSynchronize(stream);
    cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint) => hipStreamWaitEvent(stream, event, flags);
    cuStreamWaitValue32_v2(stream: usize, flag: usize, value: u32, flags: c_uint) => {
        // CUDA's comparison is cyclic, so a counter may wrap.
        wait_for_value(stream, flag, flags, move |stored| stored.wrapping_sub(value) as i32 >= 0)
    };
    cuStreamBeginCapture_v2(stream: usize, mode: c_uint) => hipStreamBeginCapture(stream, mode);
    cuStreamEndCapture(stream: usize, graph: Out<usize>) => hipStreamEndCapture(stream, graph);
    cuStreamIsCapturing(stream: usize, status: Out<c_uint>) => hipStreamIsCapturing(stream, status);

    cuEventCreate(event: Out<usize>, flags: c_uint) => hipEventCreateWithFlags(event, flags);
    cuEventDestroy_v2(event: usize) => hipEventDestroy(event);
    cuEventQuery(event: usize) => hipEventQuery(event);
    cuEventRecord(event: usize, stream: usize) => {
        // CUDA lets a pending event be recorded again.
        machine().streams.lock().event(event).recorded = None;
        hipEventRecord(event, stream)
    };
}

/// The device that the thread has made current, through either interface.
pub fn current_device() -> usize {
    CONTEXTS.with_borrow(|contexts| contexts.last().map_or(CURRENT.get(), |context| context - 1))
}

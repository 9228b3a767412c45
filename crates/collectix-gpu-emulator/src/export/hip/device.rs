//! Devices and errors.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};

use super::{LAST_ERROR, Out, Status, call, put, put_text};
use crate::error::{HipError, HipResult};
use crate::machine::{CURRENT, machine, wait_for};
use crate::memory::CAPACITY;

/// 6.3.0.
const VERSION: c_int = 60_300_000;

pub fn existing(ordinal: c_int) -> HipResult<usize> {
    usize::try_from(ordinal)
        .ok()
        .filter(|&ordinal| ordinal < machine().gpus.len())
        .ok_or(HipError::InvalidDevice)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipInit(_flags: c_uint) -> Status {
    call("hipInit", |_| Ok(()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipRuntimeGetVersion(version: Out<c_int>) -> Status {
    call("hipRuntimeGetVersion", |_| put(version, VERSION))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorName(status: Status) -> *const c_char {
    match status {
        0 => c"hipSuccess".as_ptr(),
        _ => HipError::from_repr(status).unwrap_or(HipError::Unknown).name().as_ptr(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceCount(count: Out<c_int>) -> Status {
    call("hipGetDeviceCount", |_| put(count, machine().gpus.len() as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    call("hipDeviceGet", |_| existing(ordinal).and_then(|_| put(device, ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipDeviceGetName(name: *mut u8, len: c_int, device: c_int) -> Status {
    // SAFETY: the caller has room for `len` bytes.
    call("hipDeviceGetName", |_| unsafe {
        put_text(name, len, &format!("Emulated GPU {}", existing(device)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceTotalMem(bytes: Out<usize>, device: c_int) -> Status {
    call("hipDeviceTotalMem", |_| {
        existing(device).and_then(|_| put(bytes, CAPACITY.try_into().unwrap_or(usize::MAX)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(ordinal: Out<c_int>) -> Status {
    call("hipGetDevice", |gpu| put(ordinal, gpu.ordinal as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(ordinal: c_int) -> Status {
    call("hipSetDevice", |_| existing(ordinal).map(|ordinal| CURRENT.set(ordinal)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSynchronize() -> Status {
    call("hipDeviceSynchronize", |gpu| {
        gpu.make_context();
        machine().streams.lock().check_no_capture(gpu, HipError::StreamCaptureUnsupported)?;
        wait_for(gpu, machine().begin_device_wait(gpu))
    })
}

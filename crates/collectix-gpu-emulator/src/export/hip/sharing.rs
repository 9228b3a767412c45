//! Memory between devices and between processes.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint};

use super::device::existing;
use super::{Out, Status, call, put, put_text};
use crate::error::{HipError, broken};
use crate::machine::machine;
use crate::memory::Block;
use crate::storage::Storage;

#[repr(C)]
pub struct IpcHandle([u8; 64]);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipDeviceGetPCIBusId(id: *mut u8, len: c_int, device: c_int) -> Status {
    // SAFETY: the caller has room for `len` bytes.
    call("hipDeviceGetPCIBusId", |_| unsafe {
        put_text(id, len, &format!("0000:{:02x}:00.0", existing(device)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceEnablePeerAccess(peer: c_int, _flags: c_uint) -> Status {
    call("hipDeviceEnablePeerAccess", |gpu| match existing(peer)? {
        peer if peer == gpu.ordinal => Err(HipError::InvalidDevice),
        peer if gpu.peers.lock().insert(peer) => Ok(()),
        _ => Err(HipError::PeerAccessAlreadyEnabled),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) -> Status {
    call("hipIpcGetMemHandle", |gpu| {
        let path = machine()
            .span_on(gpu, address, 0)
            .block
            .storage()
            .export()
            .map_err(|_| HipError::NotSupported)?;
        let mut bytes = [0; 64];
        bytes[..path.len()].copy_from_slice(path.as_bytes());
        put(handle, IpcHandle(bytes))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcOpenMemHandle(address: Out<usize>, handle: IpcHandle, _flags: c_uint) -> Status {
    call("hipIpcOpenMemHandle", |gpu| {
        let path = CStr::from_bytes_until_nul(&handle.0)
            .unwrap_or_else(|_| broken("a handle must have been exported"));
        let storage = Storage::import(&path.to_string_lossy()).map_err(|_| HipError::InvalidValue)?;
        put(address, machine().memory.insert(Block::over(gpu.ordinal, storage)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcCloseMemHandle(address: usize) -> Status {
    call("hipIpcCloseMemHandle", |_| {
        machine().memory.remove(address).storage().end(true);
        Ok(())
    })
}

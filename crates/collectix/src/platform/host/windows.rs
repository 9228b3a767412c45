//! Shared memory and the identity of a host, on Windows.
//!
//! Memory is a mapping of the paging file. Its name is random and ends with its last handle, and by the
//! default security descriptor only its own user and the administrators may open it.
#![allow(unsafe_code)]

use std::io;
use std::os::windows::io::{AsRawHandle, AsRawSocket, HandleOrNull, OwnedHandle};

use collectix_core::hash::stable_hash;
use serde::{Deserialize, Serialize};
use windows_sys::Win32::Foundation::{ERROR_ALREADY_EXISTS, HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::Networking::WinSock::{SIO_TCP_INITIAL_RTO, TCP_INITIAL_RTO_PARAMETERS, WSAIoctl};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_READ, FILE_MAP_WRITE, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile,
    OpenFileMappingW, PAGE_READWRITE, UnmapViewOfFile,
};
use windows_sys::Win32::System::RemoteDesktop::ProcessIdToSessionId;

pub(crate) const SEND_FLAGS: i32 = 0;
/// Here `SO_REUSEADDR` would take the port from whoever has it.
pub(crate) const CAN_REBIND: bool = false;

/// Only Linux lets a socket choose its congestion control.
pub(crate) fn skip_pacing(_socket: &tokio::net::TcpStream) {}

pub(crate) fn set_low_water(_socket: &std::net::TcpStream, _bytes: u32) {}

pub(crate) fn push_last_packet(_socket: &std::net::TcpStream) {}

pub(crate) fn send_progress(_socket: &std::net::TcpStream) -> Option<super::SendProgress> {
    None
}

/// Windows answers a refusal by dialling again for two seconds, which would delay the news of a death. This switches
/// off its retries, where it is recent enough. The caller makes its own.
pub(crate) fn fail_at_first_refusal(socket: &tokio::net::TcpSocket) {
    // In `mstcpip.h`, these two values mean the usual round-trip time, and no retransmission.
    let settings = TCP_INITIAL_RTO_PARAMETERS { Rtt: u16::MAX, MaxSynRetransmissions: u8::MAX - 1 };
    let (input, len, mut written) = ((&raw const settings).cast(), size_of_val(&settings) as u32, 0);
    let (socket, no_output, not_overlapped) =
        (socket.as_raw_socket() as _, std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: the socket is open, the input has the stated size, and the call ends before it returns.
    unsafe {
        WSAIoctl(socket, SIO_TCP_INITIAL_RTO, input, len, no_output, 0, &mut written, not_overlapped, None)
    };
}

/// Equal for processes that can map each other's memory.
pub(crate) fn memory_domain(machine: u64) -> Option<u64> {
    let mut session = 0;
    // SAFETY: the output points to a local.
    (unsafe { ProcessIdToSessionId(std::process::id(), &mut session) } != 0).then_some(())?;
    let user = std::env::var("USERNAME").unwrap_or_default();
    Some(stable_hash(user.bytes().map(u64::from).chain([session.into(), machine])))
}

pub(crate) fn core_domain() -> Option<u64> {
    None
}

pub(crate) fn network_domain() -> Option<u64> {
    None
}

pub(crate) fn boot() -> Option<u64> {
    None
}

/// How a peer finds shared memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MemoryName {
    process: u32,
    nonce: u64,
}

impl MemoryName {
    fn wide(&self) -> Vec<u16> {
        format!("Local\\collectix-{}-{:016x}\0", self.process, self.nonce).encode_utf16().collect()
    }
}

/// Keeps shared memory open to a peer for as long as it lives.
pub(crate) type MemoryHandle = OwnedHandle;

pub(crate) struct Mapping {
    view: MEMORY_MAPPED_VIEW_ADDRESS,
    len: usize,
}

// SAFETY: a view belongs to the process, and this gives out nothing but its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// It fails if the memory is shorter, and memory cannot shrink.
    fn new(memory: &OwnedHandle, access: FILE_MAP, len: usize) -> io::Result<Self> {
        // SAFETY: the handle is open, and the system chooses the address.
        let view = unsafe { MapViewOfFile(memory.as_raw_handle(), access, 0, 0, len) };
        if view.Value.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self { view, len }) }
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.view.Value.cast()
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is this value's own view.
        unsafe { UnmapViewOfFile(self.view) };
    }
}

/// Makes `len` zeroed bytes.
pub(crate) fn create_memory(len: usize) -> io::Result<(Mapping, MemoryName, MemoryHandle)> {
    let name = MemoryName { process: std::process::id(), nonce: getrandom::u64()? };
    let (high, low, wide) = ((len as u64 >> 32) as u32, len as u32, name.wide());
    // SAFETY: the name ends in a zero, and the result is a new handle or null.
    let handle = unsafe {
        own(CreateFileMappingW(
            INVALID_HANDLE_VALUE,
            std::ptr::null(),
            PAGE_READWRITE,
            high,
            low,
            wide.as_ptr(),
        ))?
    };
    if io::Error::last_os_error().raw_os_error() == Some(ERROR_ALREADY_EXISTS as i32) {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok((Mapping::new(&handle, FILE_MAP_WRITE, len)?, name, handle))
}

pub(crate) fn open_memory(name: &MemoryName, len: usize) -> io::Result<Mapping> {
    open(name, FILE_MAP_WRITE, len)
}

/// Maps a peer's memory so that this process cannot write it.
pub(crate) fn open_memory_to_read(name: &MemoryName, len: usize) -> io::Result<Mapping> {
    open(name, FILE_MAP_READ, len)
}

/// Windows does not fork.
pub(crate) fn share_with_forks(_mapping: &Mapping) -> io::Result<()> {
    Ok(())
}

/// Here memory goes back to the system only when the last peer has unmapped it.
pub(crate) fn discard_memory(_handle: &MemoryHandle, _len: usize) {}

fn open(name: &MemoryName, access: FILE_MAP, len: usize) -> io::Result<Mapping> {
    // SAFETY: the name ends in a zero, and the result is a new handle or null.
    Mapping::new(&unsafe { own(OpenFileMappingW(access, 0, name.wide().as_ptr()))? }, access, len)
}

/// # Safety
/// The handle must be null, or open and nobody else's.
pub(crate) unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: the caller says so.
    unsafe { HandleOrNull::from_raw_handle(handle) }.try_into().map_err(|_| io::Error::last_os_error())
}

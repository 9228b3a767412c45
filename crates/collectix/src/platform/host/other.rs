//! Systems on which processes share no memory, and so talk over TCP.

use std::io;

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

pub(crate) const SEND_FLAGS: i32 = 0;
pub(crate) const CAN_REBIND: bool = true;

/// Only Linux lets a socket choose its congestion control.
pub(crate) fn skip_pacing(_socket: &tokio::net::TcpStream) {}

pub(crate) fn set_low_water(_socket: &std::net::TcpStream, _bytes: u32) {}

pub(crate) fn push_last_packet(_socket: &std::net::TcpStream) {}

pub(crate) fn send_progress(_socket: &std::net::TcpStream) -> Option<super::SendProgress> {
    None
}

/// A refused dial fails at once here anyway.
pub(crate) fn fail_at_first_refusal(_socket: &tokio::net::TcpSocket) {}

pub(crate) type Mapping = MmapRaw;

pub(crate) fn memory_domain(_machine: u64) -> Option<u64> {
    None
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MemoryName;

pub(crate) type MemoryHandle = std::fs::File;

pub(crate) fn create_memory(_len: usize) -> io::Result<(Mapping, MemoryName, MemoryHandle)> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn open_memory(_name: &MemoryName, _len: usize) -> io::Result<Mapping> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) use self::open_memory as open_memory_to_read;

pub(crate) fn share_with_forks(_mapping: &Mapping) -> io::Result<()> {
    Ok(())
}

pub(crate) fn discard_memory(_handle: &MemoryHandle, _len: usize) {}

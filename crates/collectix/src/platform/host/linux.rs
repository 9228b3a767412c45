//! Shared memory and the identity of a host, on Linux.
//!
//! Memory is a memfd, which the peer opens through `/proc`. It has no name that could be left behind,
//! is open to its own user only, and does not count against the size of `/dev/shm`.

use std::fs::{self, File};
use std::io;
use std::mem::offset_of;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use collectix_core::hash::stable_hash;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::SendProgress;

/// A write to a dead peer must be an error, not a signal.
pub(crate) const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
/// Whether `SO_REUSEADDR` only lets a listener follow an earlier one's lingering connections.
pub(crate) const CAN_REBIND: bool = true;

/// A refused dial fails at once here anyway.
pub(crate) fn fail_at_first_refusal(_socket: &tokio::net::TcpSocket) {}

/// Turns pacing off for a connection that never leaves the host. BBR would set a timer for each of its segments, though
/// there is no queue to protect. Any user may choose Reno, and a refusal only leaves the system's choice.
pub(crate) fn skip_pacing(socket: &tokio::net::TcpStream) {
    _ = socket2::SockRef::from(socket).set_tcp_congestion(b"reno");
}

pub(crate) type Mapping = MmapRaw;

/// Makes a socket readable only once it holds this many bytes, or has ended.
#[allow(unsafe_code)]
pub(crate) fn set_low_water(socket: &TcpStream, bytes: u32) {
    let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
    // SAFETY: the option is an integer of this size, and is only read.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
}

/// Sends the short packet that ends a long write. Linux's autocorking would hold it, in the hope of more to fill it, until
/// the earlier packets have left. Setting `TCP_NODELAY` again flushes it, as tcp(7) says.
pub(crate) fn push_last_packet(socket: &TcpStream) {
    _ = socket.set_nodelay(true);
}

/// Needs Linux 4.10.
#[allow(unsafe_code)]
pub(crate) fn send_progress(socket: &TcpStream) -> Option<SendProgress> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: all zeros are a valid `tcp_info`, and the kernel writes at most `len` bytes to it.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let value = (&raw mut info).cast();
        (libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len), info)
    };
    (status == 0 && len as usize >= offset_of!(libc::tcp_info, tcpi_sndbuf_limited)).then(|| SendProgress {
        queued: info.tcpi_notsent_bytes as usize + info.tcpi_unacked as usize * info.tcpi_snd_mss as usize,
        delivered: info.tcpi_bytes_acked,
        busy: Duration::from_micros(info.tcpi_busy_time.saturating_sub(info.tcpi_rwnd_limited)),
    })
}

/// Equal for processes that can map each other's memory. A network namespace counts as a host of its own.
pub(crate) fn memory_domain(_machine: u64) -> Option<u64> {
    Some(stable_hash([
        boot()?,
        namespace("pid")?,
        namespace("net")?,
        rustix::process::geteuid().as_raw().into(),
    ]))
}

/// Equal for processes that compete for the same cores.
pub(crate) fn core_domain() -> Option<u64> {
    let allowed = rustix::thread::sched_getaffinity(None).ok()?;
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).map(|core| core as u64);
    Some(stable_hash(cores.chain([boot()?])))
}

/// Equal for processes that share a network stack.
pub(crate) fn network_domain() -> Option<u64> {
    Some(stable_hash([boot()?, namespace("net")?]))
}

fn namespace(kind: &str) -> Option<u64> {
    fs::metadata(format!("/proc/thread-self/ns/{kind}")).ok().map(|link| link.ino())
}

/// Equal for processes on one running kernel.
pub(crate) fn boot() -> Option<u64> {
    Some(stable_hash(fs::read("/proc/sys/kernel/random/boot_id").ok()?.into_iter().map(u64::from)))
}

/// How a peer finds shared memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MemoryName {
    process: u32,
    descriptor: i32,
    nonce: u64,
}

/// Keeps shared memory open to a peer for as long as it lives.
pub(crate) type MemoryHandle = File;

/// Makes `len` zeroed bytes.
pub(crate) fn create_memory(len: usize) -> io::Result<(Mapping, MemoryName, MemoryHandle)> {
    let nonce = getrandom::u64()?;
    let file =
        File::from(rustix::fs::memfd_create(label(nonce), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    file.set_len(len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    let name = MemoryName { process: std::process::id(), descriptor: file.as_raw_fd(), nonce };
    Ok((map(&file, len)?, name, file))
}

pub(crate) fn open_memory(name: &MemoryName, len: usize) -> io::Result<Mapping> {
    map(&open(name, len)?, len)
}

/// Maps a peer's memory so that this process cannot write it.
pub(crate) fn open_memory_to_read(name: &MemoryName, len: usize) -> io::Result<Mapping> {
    withhold_from_forks(MmapOptions::new().len(len).map_raw_read_only(&open(name, len)?)?)
}

/// Lets a forked child keep a mapping, as it keeps the program's other memory.
pub(crate) fn share_with_forks(mapping: &Mapping) -> io::Result<()> {
    mapping.advise(Advice::DoFork)
}

/// Gives memory back to the system, even if peers still map it. They then read zeros.
pub(crate) fn discard_memory(handle: &MemoryHandle, len: usize) {
    _ = rustix::fs::fallocate(handle, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len as u64);
}

fn open(name: &MemoryName, len: usize) -> io::Result<File> {
    let path = format!("/proc/{}/fd/{}", name.process, name.descriptor);
    // Opening anything else could have effects, so look first.
    if !fs::read_link(&path)?.to_string_lossy().starts_with(&format!("/memfd:{}", label(name.nonce))) {
        return Err(io::Error::other(format!("{path} is not the peer's memory")));
    }
    let file = File::options().read(true).write(true).open(&path)?;
    // Memory that shrank under the mapping would raise SIGBUS.
    if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) || file.metadata()?.len() < len as u64
    {
        return Err(io::Error::other(format!("{path} is too short, or could become so")));
    }
    Ok(file)
}

fn map(file: &File, len: usize) -> io::Result<Mapping> {
    withhold_from_forks(MmapOptions::new().len(len).map_raw(file)?)
}

/// A forked child must neither write the rings nor keep them alive.
fn withhold_from_forks(mapping: Mapping) -> io::Result<Mapping> {
    mapping.advise(Advice::DontFork).map(|()| mapping)
}

fn label(nonce: u64) -> String {
    format!("collectix-{nonce:016x}")
}

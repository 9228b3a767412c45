//! What lies behind NCCL's interface: communicators that pass their data through files, and so work between
//! processes. As on NVLink, a member that waits for a dead one waits until it is aborted.

mod arithmetic;
mod kernel;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;

pub use self::arithmetic::{Arithmetic, size_of_type};
pub use self::kernel::{Kernel, PeerRange};
use crate::error::{HipError, require};
use crate::gpu::Gpu;

pub type Status = u32;

pub const SUCCESS: Status = 0;
pub const DEVICE_ERROR: Status = 1;
pub const SYSTEM_ERROR: Status = 2;
pub const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
pub const IN_PROGRESS: Status = 7;

const POLL: Duration = Duration::from_micros(200);

/// What an injected error looks like here.
pub fn status_of(error: HipError) -> Status {
    if error == HipError::OutOfMemory { SYSTEM_ERROR } else { DEVICE_ERROR }
}

pub struct Communicator {
    /// The prefix of the names of the communicator's files.
    pub id: String,
    pub rank: usize,
    pub size: usize,
    pub gpu: &'static Gpu,
    status: AtomicU32,
    is_aborted: AtomicBool,
    /// By peer, how many messages have been sent and received.
    counts: Mutex<Vec<[u64; 2]>>,
}

impl Communicator {
    pub fn new(id: String, rank: usize, size: usize, gpu: &'static Gpu) -> Arc<Self> {
        let (status, is_aborted) = Default::default();
        Arc::new(Self { id, rank, size, gpu, status, is_aborted, counts: Mutex::new(vec![[0; 2]; size]) })
    }

    pub fn status(&self) -> Status {
        self.status.load(SeqCst)
    }

    /// Does `work` a little later. The communicator reports that it is in progress until then.
    pub fn defer(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<(), Status> + Send + 'static,
    ) -> Status {
        require(
            self.status.swap(IN_PROGRESS, SeqCst) != IN_PROGRESS,
            "a communicator must be idle to be used",
        );
        let this = self.clone();
        thread::spawn(move || {
            thread::sleep(POLL);
            let status = work(&this).err().unwrap_or(SUCCESS);
            let _ = this.status.compare_exchange(IN_PROGRESS, status, SeqCst, SeqCst);
        });
        IN_PROGRESS
    }

    pub fn fail(&self, status: Status) {
        self.status.store(status, SeqCst);
    }

    /// Meets the other members, each of which must have a device of its own.
    pub fn rendezvous(&self) -> Result<(), Status> {
        let devices = self.all_gather(&self.gpu.ordinal.to_le_bytes())?;
        let is_shared = devices.iter().enumerate().any(|(rank, device)| devices[..rank].contains(device));
        if is_shared { Err(INVALID_USAGE) } else { Ok(()) }
    }

    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
        (0..self.size).try_for_each(|peer| self.send(peer, own))?;
        (0..self.size).map(|peer| self.receive(peer)).collect()
    }

    pub fn send(&self, peer: usize, bytes: &[u8]) -> Result<(), Status> {
        let file = self.next_file(peer, false);
        let draft = file.with_extension("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, file)).map_err(|_| SYSTEM_ERROR)
    }

    pub fn receive(&self, peer: usize) -> Result<Vec<u8>, Status> {
        let file = self.next_file(peer, true);
        while !self.is_aborted.load(SeqCst) {
            match fs::read(&file) {
                Ok(bytes) => return fs::remove_file(file).map(|()| bytes).map_err(|_| SYSTEM_ERROR),
                Err(_) => thread::sleep(POLL),
            }
        }
        Err(SYSTEM_ERROR)
    }

    /// Ends the kernels, hung or not, and removes the files that the members have left unread.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        self.gpu.faults.release();
        while self.status() == IN_PROGRESS {
            thread::sleep(POLL);
        }
        let files = fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten();
        for file in
            files.filter(|file| file.file_name().to_string_lossy().starts_with(&format!("{}-", self.id)))
        {
            let _ = fs::remove_file(file.path());
        }
    }

    fn next_file(&self, peer: usize, is_received: bool) -> PathBuf {
        let count = &mut self.counts.lock()[peer][usize::from(is_received)];
        let (from, to) = if is_received { (peer, self.rank) } else { (self.rank, peer) };
        *count += 1;
        std::env::temp_dir().join(format!("{}-{from}-{to}-{count}", self.id))
    }
}

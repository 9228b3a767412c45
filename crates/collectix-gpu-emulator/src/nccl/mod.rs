//! What lies behind NCCL's interface: communicators that pass their data through files, and so work between
//! processes. As on NVLink, a member that waits for a dead one waits until it is aborted.

mod arithmetic;
mod kernel;
pub mod mailbox;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::arithmetic::{Arithmetic, size_of_type};
pub use self::kernel::{Collective, Kernel, PeerRange, Transfers};
use self::mailbox::{Lane, Mailbox};
use crate::error::{HipError, require};
use crate::gpu::Gpu;
use crate::machine::machine;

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
    /// The name of the communicator's folder.
    pub id: String,
    pub rank: usize,
    pub size: usize,
    pub gpu: &'static Gpu,
    status: AtomicU32,
    is_aborted: AtomicBool,
    mailbox: Mailbox,
    random: Mutex<fastrand::Rng>,
}

impl Communicator {
    pub fn new(id: String, rank: usize, size: usize, gpu: &'static Gpu) -> Result<Arc<Self>, Status> {
        let (status, is_aborted) = Default::default();
        let mailbox = Mailbox::join(&id, rank).map_err(|_| SYSTEM_ERROR)?;
        let random = Mutex::new(fastrand::Rng::with_seed(machine().config.seed ^ ((rank as u64) << 32)));
        Ok(Arc::new(Self { id, rank, size, gpu, status, is_aborted, mailbox, random }))
    }

    /// A seeded delay, no longer than the device's jitter.
    pub fn jitter(&self) -> Duration {
        self.gpu.jitter.lock().mul_f64(self.random.lock().f64())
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
            thread::sleep(POLL / 2 + this.jitter());
            let status = work(&this).err().unwrap_or(SUCCESS);
            let _ = this.status.compare_exchange(IN_PROGRESS, status, SeqCst, SeqCst);
        });
        IN_PROGRESS
    }

    pub fn fail(&self, status: Status) {
        self.status.store(status, SeqCst);
    }

    /// Meets the other members. No two may have the same device of the same host, which `NCCL_HOSTID` names.
    pub fn rendezvous(&self) -> Result<(), Status> {
        let own = format!("{} {}", self.gpu.ordinal, std::env::var("NCCL_HOSTID").unwrap_or_default());
        let devices = self.all_gather(own.as_bytes())?;
        let is_shared = devices.iter().enumerate().any(|(rank, device)| devices[..rank].contains(device));
        if is_shared { Err(INVALID_USAGE) } else { Ok(()) }
    }

    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
        (0..self.size).try_for_each(|peer| self.send(Lane::Bootstrap, peer, own))?;
        (0..self.size).map(|peer| self.receive(Lane::Bootstrap, peer)).collect()
    }

    pub fn send(&self, lane: Lane, peer: usize, bytes: &[u8]) -> Result<(), Status> {
        self.mailbox.send(lane, peer, bytes).map_err(|_| SYSTEM_ERROR)
    }

    pub fn receive(&self, lane: Lane, peer: usize) -> Result<Vec<u8>, Status> {
        loop {
            self.check_not_aborted()?;
            match self.mailbox.try_receive(lane, peer) {
                Some(bytes) => return Ok(bytes),
                None => thread::sleep(POLL),
            }
        }
    }

    /// Sleeps, unless the communicator is aborted first.
    pub fn sleep_until(&self, end: Instant) -> Result<(), Status> {
        while let Some(rest) = end.checked_duration_since(Instant::now()) {
            self.check_not_aborted()?;
            thread::sleep(rest.min(10 * POLL));
        }
        Ok(())
    }

    /// Stands still until the communicator is aborted.
    pub fn hang(&self) -> Status {
        while !self.is_aborted() {
            thread::sleep(POLL);
        }
        SYSTEM_ERROR
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted.load(SeqCst)
    }

    pub fn check_not_aborted(&self) -> Result<(), Status> {
        if self.is_aborted() { Err(SYSTEM_ERROR) } else { Ok(()) }
    }

    /// Ends this communicator's kernels, hung or not.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        self.gpu.faults.wake();
        while self.status() == IN_PROGRESS {
            thread::sleep(POLL);
        }
        self.destroy();
    }

    pub fn destroy(&self) {
        self.mailbox.leave();
    }
}

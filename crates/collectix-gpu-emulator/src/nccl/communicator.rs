//! One member of a communicator: how it meets the others, waits for them and ends.
//!
//! To finalize is local: a member waits for its own kernels, and disconnects. To destroy or abort does that too, then
//! waits until every other member has disconnected or exited, and then waits for the device, since it frees memory.
//! Real NCCL waits only for members in other processes that use its proxy thread. Here every member counts.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::job::Job;
use super::launch::Connection;
use super::mailbox::{Lane, Mailbox};
use super::{INVALID_USAGE, POLL, SYSTEM_ERROR, Status};
use crate::gpu::Gpu;
use crate::machine::{machine, stall_for, wait_for};
use crate::queue::Done;

pub struct Communicator {
    pub rank: usize,
    pub size: usize,
    pub gpu: &'static Gpu,
    /// The first error, which is permanent.
    pub(super) error: OnceLock<Status>,
    pub(super) job: Mutex<Option<Job>>,
    pub(super) connected: Mutex<HashSet<Connection>>,
    pub(super) last_kernel: Mutex<Option<Done>>,
    has_met: AtomicBool,
    is_aborted: AtomicBool,
    mailbox: Mailbox,
    random: Mutex<fastrand::Rng>,
}

impl Communicator {
    pub fn new(id: &str, rank: usize, size: usize, gpu: &'static Gpu) -> Result<Arc<Self>, Status> {
        let (error, job, connected, last_kernel, has_met, is_aborted) = Default::default();
        let mailbox = Mailbox::join(id, rank).map_err(|_| SYSTEM_ERROR)?;
        let random = Mutex::new(fastrand::Rng::with_seed(machine().config.seed ^ ((rank as u64) << 32)));
        Ok(Arc::new(Self {
            rank,
            size,
            gpu,
            error,
            job,
            connected,
            last_kernel,
            has_met,
            is_aborted,
            mailbox,
            random,
        }))
    }

    /// A seeded delay, no longer than the device's jitter.
    pub fn jitter(&self) -> Duration {
        self.gpu.jitter.lock().mul_f64(self.random.lock().f64())
    }

    pub fn fail(&self, status: Status) {
        self.error.get_or_init(|| status);
    }

    /// Meets the other members. No two may have the same device of the same host, which `NCCL_HOSTID` names.
    pub fn rendezvous(&self) -> Result<(), Status> {
        let own = format!("{} {}", self.gpu.ordinal, std::env::var("NCCL_HOSTID").unwrap_or_default());
        let devices = self.all_gather(own.as_bytes())?;
        let is_shared = devices.iter().enumerate().any(|(rank, device)| devices[..rank].contains(device));
        self.has_met.store(!is_shared, SeqCst);
        if is_shared { Err(INVALID_USAGE) } else { Ok(()) }
    }

    fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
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
        self.join_aborted_job();
        self.destroy();
    }

    pub fn finalize(&self) {
        let last_kernel = self.last_kernel.lock().clone();
        let _ = wait_for(self.gpu, last_kernel);
        self.mailbox.disconnect();
    }

    pub fn destroy(&self) {
        self.finalize();
        while self.has_met.load(SeqCst) && self.mailbox.is_anyone_connected() {
            thread::sleep(10 * POLL);
        }
        self.mailbox.leave();
        let _ = stall_for(self.gpu, &machine().begin_device_wait(self.gpu));
    }
}

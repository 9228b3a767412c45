//! What a stream runs. On a device that has failed, work is abandoned at its next piece.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use collectix_device::Direction;
use fastrand::Rng;

use crate::error::HipResult;
use crate::fault;
use crate::gpu::Gpu;
use crate::machine::machine;
use crate::memory::{BlockRange, OnDevice, Pinned};
use crate::race::Access;
use crate::trace;

/// A copy moves in this many pieces, so that a reader that comes too early sees a torn buffer.
const PIECES: usize = 4;
const FLAG_POLL: Duration = Duration::from_micros(100);

pub enum StreamOp {
    /// Does nothing but wait for its predecessors.
    Marker,
    /// A kernel that repeats `pattern` over `target`.
    Fill {
        target: BlockRange<OnDevice>,
        pattern: Vec<u8>,
        delay: Duration,
    },
    /// A kernel that adds `addend` to each `u32` of `target`, wrapping.
    Add {
        target: BlockRange<OnDevice>,
        addend: u32,
        delay: Duration,
    },
    /// Holds the stream until the host has raised the flag.
    WaitValue(Arc<Flag>),
    Copy(Memcpy),
    Across {
        target: BlockRange<OnDevice>,
        source: BlockRange<OnDevice>,
    },
    /// A kernel of NCCL.
    Kernel {
        name: &'static str,
        accesses: Vec<Access>,
        run: Box<dyn FnOnce() + Send>,
    },
}

impl StreamOp {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Marker => "a marker",
            Self::Fill { .. } => "a fill",
            Self::Add { .. } => "an add",
            Self::WaitValue(_) => "a flag wait",
            Self::Copy(Memcpy { direction: Direction::ToHost, .. }) => "a copy to the host",
            Self::Copy(_) => "a copy to the device",
            Self::Across { .. } => "a copy within device memory",
            Self::Kernel { name, .. } => name,
        }
    }

    pub fn accesses(&self) -> Vec<Access> {
        match self {
            Self::Marker | Self::WaitValue(_) => Vec::new(),
            Self::Fill { target, .. } | Self::Add { target, .. } => vec![target.access(true)],
            Self::Copy(Memcpy { direction, device, pinned, .. }) => {
                let is_to_host = *direction == Direction::ToHost;
                let host = pinned.as_ref().map(|span| span.access(is_to_host));
                host.into_iter().chain([device.access(!is_to_host)]).collect()
            }
            Self::Across { target, source } => vec![source.access(false), target.access(true)],
            Self::Kernel { accesses, .. } => accesses.clone(),
        }
    }

    /// Runs the operation, and returns the time when it was due to end.
    pub fn run(self, gpu: &Gpu, ready: Instant, random: &mut Rng) -> HipResult<Instant> {
        if !matches!(self, Self::WaitValue(_)) {
            gpu.faults.health()?;
        }
        let mut jitter = || gpu.jitter.lock().mul_f64(random.f64());
        match self {
            Self::Marker => Ok(ready),
            Self::Fill { target, pattern, delay } => {
                let end = spend_kernel_time(gpu, ready, delay + jitter())?;
                fill(&mut target.bytes(), &pattern);
                Ok(end)
            }
            Self::Add { target, addend, delay } => {
                let end = spend_kernel_time(gpu, ready, delay + jitter())?;
                for element in target.bytes().as_chunks_mut().0 {
                    *element = u32::from_ne_bytes(*element).wrapping_add(addend).to_ne_bytes();
                }
                Ok(end)
            }
            Self::WaitValue(flag) => flag.wait(gpu),
            Self::Copy(transfer) => transfer.run(gpu, ready + jitter()),
            Self::Across { target, source } => {
                let (start, length) =
                    gpu.engine(Direction::Across).lock().book(ready + jitter(), source.len());
                sleep_until(start + length);
                gpu.faults.pass(fault::COPY).inspect_err(|&error| gpu.faults.stick(error))?;
                let bytes = source.bytes().to_vec();
                target.bytes().copy_from_slice(&bytes);
                Ok(Instant::now())
            }
            Self::Kernel { run, .. } => {
                run();
                Ok(Instant::now())
            }
        }
    }
}

/// A word of pinned memory that a stream waits on.
pub struct Flag {
    pub word: BlockRange<Pinned>,
    pub is_reached: Box<dyn Fn(u32) -> bool + Send + Sync>,
}

impl Flag {
    pub fn is_raised(&self) -> bool {
        (self.is_reached)(self.word.load())
    }

    fn wait(self: Arc<Self>, gpu: &Gpu) -> HipResult<Instant> {
        while !self.is_raised() && gpu.faults.health().is_ok() {
            std::thread::sleep(FLAG_POLL);
        }
        machine().streams.lock().races.end_wait(&self);
        Ok(Instant::now())
    }
}

pub struct Memcpy {
    direction: Direction,
    device: BlockRange<OnDevice>,
    host: usize,
    pinned: Option<BlockRange<Pinned>>,
}

impl Memcpy {
    /// # Safety
    ///
    /// `host` must address as many bytes as `device` has, writable if they are the target, until the
    /// transfer ends. That holds by itself if they are `pinned`.
    pub unsafe fn new(
        direction: Direction,
        device: BlockRange<OnDevice>,
        host: usize,
        pinned: Option<BlockRange<Pinned>>,
    ) -> Self {
        Self { direction, device, host, pinned }
    }

    fn run(self, gpu: &Gpu, ready: Instant) -> HipResult<Instant> {
        let len = self.device.len();
        let (mut due, length) = gpu.engine(self.direction).lock().book(ready, len);
        sleep_until(due);
        let started = SystemTime::now();
        for piece in 0..PIECES {
            if piece == PIECES / 2
                && gpu.faults.pass(fault::COPY).inspect_err(|&error| gpu.faults.stick(error))?
            {
                // Time lost in a hang is not regained.
                due = Instant::now();
            }
            due += length / PIECES as u32;
            sleep_until(due);
            gpu.faults.health()?;
            self.copy_range(len * piece / PIECES..len * (piece + 1) / PIECES);
        }
        trace::record(gpu, self.direction, len, started);
        Ok(due)
    }

    fn copy_range(&self, range: Range<usize>) {
        let host = (self.host + range.start) as *mut u8;
        let device = &mut self.device.bytes()[range];
        // SAFETY: `new` was promised the host's bytes, and the device's are ours alone.
        unsafe {
            match self.direction {
                Direction::ToHost => host.copy_from_nonoverlapping(device.as_ptr(), device.len()),
                _ => host.copy_to_nonoverlapping(device.as_mut_ptr(), device.len()),
            }
        }
    }
}

/// Returns when the kernel was due to end. Time lost in a hang is not regained.
fn spend_kernel_time(gpu: &Gpu, ready: Instant, time: Duration) -> HipResult<Instant> {
    let has_hung = gpu.faults.pass(fault::KERNEL).inspect_err(|&error| gpu.faults.stick(error))?;
    let end = if has_hung { Instant::now() } else { ready } + time;
    sleep_until(end);
    Ok(end)
}

/// Repeats the pattern by doubling it, which is fast even in a debug build.
fn fill(bytes: &mut [u8], pattern: &[u8]) {
    let mut filled = pattern.len().min(bytes.len());
    bytes[..filled].copy_from_slice(&pattern[..filled]);
    while filled < bytes.len() {
        let more = filled.min(bytes.len() - filled);
        bytes.copy_within(..more, filled);
        filled += more;
    }
}

fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}

//! What a stream runs. On a device that has failed, work is abandoned at its next piece.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use collectix_device::Direction;
use fastrand::Rng;

use crate::error::Outcome;
use crate::fault;
use crate::gpu::Gpu;
use crate::memory::{OnDevice, Pinned, Span};
use crate::trace;

/// Enough for a reader that comes too early to see a torn buffer, and few enough to cost little.
const PIECES: usize = 4;

pub enum Work {
    /// Only passes on the order of what it waits for.
    Marker,
    /// A kernel that repeats `pattern` over `target`.
    Fill {
        target: Span<OnDevice>,
        pattern: Vec<u8>,
        delay: Duration,
    },
    Copy(Transfer),
    Across {
        target: Span<OnDevice>,
        source: Span<OnDevice>,
    },
    Kernel(Box<dyn FnOnce() + Send>),
}

impl Work {
    /// Returns the time when it was due to end.
    pub fn run(self, gpu: &Gpu, ready: Instant, random: &mut Rng) -> Outcome<Instant> {
        gpu.faults.health()?;
        let mut jitter = || gpu.jitter.lock().mul_f64(random.f64());
        match self {
            Self::Marker => Ok(ready),
            Self::Fill { target, pattern, delay } => {
                let end = ready + delay + jitter();
                sleep_until(end);
                fill(&mut target.bytes(), &pattern);
                Ok(end)
            }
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
            Self::Kernel(run) => {
                run();
                Ok(Instant::now())
            }
        }
    }
}

pub struct Transfer {
    direction: Direction,
    device: Span<OnDevice>,
    host: usize,
    _pinned: Option<Span<Pinned>>,
}

impl Transfer {
    /// # Safety
    ///
    /// `host` must address as many bytes as `device` has, writable if they are the target, until the
    /// transfer ends. That holds by itself if they are `pinned`.
    pub unsafe fn new(
        direction: Direction,
        device: Span<OnDevice>,
        host: usize,
        pinned: Option<Span<Pinned>>,
    ) -> Self {
        Self { direction, device, host, _pinned: pinned }
    }

    fn run(self, gpu: &Gpu, ready: Instant) -> Outcome<Instant> {
        let len = self.device.len();
        let (mut due, length) = gpu.engine(self.direction).lock().book(ready, len);
        sleep_until(due);
        let started = SystemTime::now();
        for piece in 0..PIECES {
            if piece == PIECES / 2
                && gpu.faults.pass(fault::COPY).inspect_err(|&error| gpu.faults.stick(error))?
            {
                // Time lost in a hang is not made up.
                due = Instant::now();
            }
            due += length / PIECES as u32;
            sleep_until(due);
            gpu.faults.health()?;
            self.carry(len * piece / PIECES..len * (piece + 1) / PIECES);
        }
        trace::record(gpu, self.direction, len, started);
        Ok(due)
    }

    fn carry(&self, range: Range<usize>) {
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

/// By doubling, which is fast even in a debug build.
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

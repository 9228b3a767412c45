//! The one emulated machine of a process, and each thread's view of it.

use std::cell::Cell;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::config::Config;
use crate::error::{HipError, HipResult, broken, require};
use crate::gpu::Gpu;
use crate::memory::{BlockRange, Heap, OnDevice, Pinned, Reachable};
use crate::queue::Done;
use crate::streams::{Stream, StreamTable};
use crate::trace;

thread_local! {
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
    pub static IS_CUDA_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread has come in through CUDA's interface, where HIP's peculiarities do not apply.
pub fn is_cuda_call() -> bool {
    IS_CUDA_CALL.get()
}

pub struct Machine {
    pub config: Config,
    pub gpus: Vec<Gpu>,
    pub memory: Heap<OnDevice>,
    pub pinned: Heap<Pinned>,
    pub streams: Mutex<StreamTable>,
}

pub fn machine() -> &'static Machine {
    boot(None)
}

/// Starts the machine, unless it is running. Only the first call sets the number of devices.
pub fn boot(devices: Option<usize>) -> &'static Machine {
    static MACHINE: OnceLock<Machine> = OnceLock::new();
    MACHINE.get_or_init(|| {
        let config = Config::from_environment();
        if let Some(path) = &config.trace {
            trace::open(path);
        }
        Machine {
            gpus: (0..devices.or(config.devices).unwrap_or(2))
                .map(|ordinal| Gpu::new(ordinal, &config))
                .collect(),
            memory: Heap::new(),
            pinned: Heap::new(),
            streams: Mutex::new(StreamTable::new(config.seed)),
            config,
        }
    })
}

impl Machine {
    pub fn current(&self) -> HipResult<&Gpu> {
        self.gpus.get(CURRENT.get()).ok_or(HipError::NoDevice)
    }

    /// A stream that is about to be given work.
    pub fn working_stream(&self, handle: usize, current: &'static Gpu) -> HipResult<Stream> {
        let mut streams = self.streams.lock();
        let stream = streams.stream(handle, current);
        require(
            stream.gpu.ordinal == current.ordinal,
            "a stream must be given work while its own device is current",
        );
        if let Some(capture) = streams.implicit_capture(stream) {
            return Err(capture.invalidate(HipError::StreamCaptureImplicit));
        }
        current.faults.health().map(|()| stream)
    }

    /// Device memory that `gpu` is about to work on.
    pub fn span_on(&self, gpu: &Gpu, address: usize, len: usize) -> BlockRange<OnDevice> {
        let span =
            self.memory.find(address, len).unwrap_or_else(|| broken("the address must be in device memory"));
        let is_in_reach = span.block.device == gpu.ordinal || gpu.peers.lock().contains(&span.block.device);
        require(is_in_reach, "a stream may not touch the memory of another device");
        span
    }

    /// Device or pinned memory that a kernel on `gpu` is about to work on.
    pub fn reachable_from(&self, gpu: &Gpu, address: usize, len: usize) -> Reachable {
        if len == 0 {
            return Reachable::Empty;
        }
        let Some(span) = self.pinned.find(address, len) else {
            return Reachable::Device(self.span_on(gpu, address, len));
        };
        require(
            span.block.is_pinned_for(gpu.ordinal),
            "a kernel needs host memory that is pinned for its device",
        );
        Reachable::Pinned(span)
    }

    /// The work on `gpu` that a device-wide wait must wait for. Work that is queued later does not prolong the wait.
    pub fn begin_device_wait(&self, gpu: &Gpu) -> Vec<Done> {
        gpu.usage.lock().device_waits += 1;
        self.streams.lock().everything(gpu)
    }

    /// Tells the race check that the host has seen `work` end.
    pub fn host_saw(&self, work: &[Done]) {
        let mut streams = self.streams.lock();
        work.iter().for_each(|done| streams.races.host_saw(&done.clock));
    }
}

/// Waits as the side effect of a call, such as a free. A program should not count on that, so it orders nothing.
///
/// Even on a device that has failed, the work is over when this returns.
pub fn stall_for(gpu: &Gpu, work: &[Done]) -> HipResult {
    for done in work {
        done.wait();
    }
    gpu.faults.health()
}

/// Waits as [`stall_for`] does, and orders all work that is queued later after `work`.
pub fn wait_for(gpu: &Gpu, work: impl IntoIterator<Item = Done>) -> HipResult {
    let work = Vec::from_iter(work);
    let outcome = stall_for(gpu, &work);
    machine().host_saw(&work);
    outcome
}

//! The one emulated machine of a process, and each thread's view of it.

use std::cell::Cell;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::config::Config;
use crate::error::{HipError, Outcome, broken, require};
use crate::gpu::Gpu;
use crate::memory::{Heap, OnDevice, Pinned, Span};
use crate::order::{Order, Stream};
use crate::queue::Done;
use crate::trace;

thread_local! {
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub struct Machine {
    pub gpus: Vec<Gpu>,
    pub memory: Heap<OnDevice>,
    pub pinned: Heap<Pinned>,
    pub order: Mutex<Order>,
}

pub fn machine() -> &'static Machine {
    boot(None)
}

/// Only the first call counts.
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
            order: Mutex::new(Order::new(config.seed)),
        }
    })
}

impl Machine {
    pub fn current(&self) -> Outcome<&Gpu> {
        self.gpus.get(CURRENT.get()).ok_or(HipError::NoDevice)
    }

    /// A stream that is about to be given work.
    pub fn working_stream(&self, handle: usize, current: &'static Gpu) -> Outcome<Stream> {
        let stream = self.order.lock().stream(handle, current);
        require(
            stream.gpu.ordinal == current.ordinal,
            "a stream must be given work while its own device is current",
        );
        current.faults.health().map(|()| stream)
    }

    /// Device memory that `gpu` is about to work on.
    pub fn span_on(&self, gpu: &Gpu, address: usize, len: usize) -> Span<OnDevice> {
        let span =
            self.memory.find(address, len).unwrap_or_else(|| broken("the address must be in device memory"));
        let is_in_reach = span.block.device == gpu.ordinal || gpu.peers.lock().contains(&span.block.device);
        require(is_in_reach, "a stream may not touch the memory of another device");
        span
    }

    pub fn wait_for_device(&self, gpu: &Gpu) -> Outcome {
        gpu.usage.lock().device_waits += 1;
        let work = self.order.lock().everything(gpu);
        wait_for(gpu, work)
    }
}

/// Even on a device that has failed, the work is over when this returns.
pub fn wait_for(gpu: &Gpu, work: impl IntoIterator<Item = Done>) -> Outcome {
    for done in work {
        done.wait();
    }
    gpu.faults.health()
}

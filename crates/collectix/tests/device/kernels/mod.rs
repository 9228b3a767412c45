//! Work of the user's own on a stream, for tests of ordering. It runs on the emulator and on hardware, and needs
//! no compiler.
#![allow(unsafe_code)]

mod copies;
mod ptx;

use std::sync::Arc;
use std::time::Duration;

use collectix::device::{DeviceBuffer, Stream};
use collectix_device::Direction;
use collectix_gpu_emulator::Control;

use self::copies::CopyChain;
use self::ptx::FillKernel;
use crate::rig;

/// Queues work on one stream. Dropping it waits for that work, so declare it after the buffers that it uses.
pub struct Kernels {
    stream: Stream,
    filler: Filler,
}

enum Filler {
    Emulated(&'static Control),
    Ptx(FillKernel),
    Copies(CopyChain),
}

impl Kernels {
    /// Blocks while it loads and tries out what it needs, so that queueing work later does not.
    pub fn on(stream: &Stream) -> Self {
        let filler = match rig::emulator_if_any() {
            Some(control) => Filler::Emulated(control),
            None if rig::is_cuda() && FillKernel::is_supported() => Filler::Ptx(FillKernel::load(stream)),
            None => Filler::Copies(CopyChain::calibrate(stream)),
        };
        Self { stream: stream.clone(), filler }
    }

    /// Queues work that keeps the stream busy for about `delay`, and then sets every element to `value`.
    pub fn fill(&self, buffer: &DeviceBuffer<u32>, value: u8, delay: Duration) {
        match &self.filler {
            Filler::Emulated(control) => control.fill(&self.stream, buffer, &[value.into()], delay),
            Filler::Ptx(kernel) => kernel.launch(&self.stream, buffer, value, delay),
            Filler::Copies(chain) => chain.queue(&self.stream, buffer, value, delay),
        }
    }

    /// Queues a copy, which records what the stream sees in `source` at this point.
    pub fn copy(&self, source: &DeviceBuffer<u32>, target: &DeviceBuffer<u32>) {
        assert_eq!(source.len(), target.len());
        let (to, from) = (target.as_ptr().cast(), source.as_ptr().cast());
        // SAFETY: both ranges are whole buffers, which the test keeps until the stream is done.
        unsafe { self.stream.copy(to, from, size_of::<u32>() * source.len(), Direction::Across) }.unwrap();
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // A failed test may have left the stream waiting for good.
        if !std::thread::panicking() {
            self.stream.synchronize().unwrap();
        }
    }
}

/// Two buffers over the same memory: one to move into a call, and one for the work around that call.
pub fn alias(buffer: DeviceBuffer<u32>) -> (DeviceBuffer<u32>, DeviceBuffer<u32>) {
    let shared = Arc::new(buffer);
    // SAFETY: each keeps the memory alive, and the test orders their uses by a stream.
    let view =
        || unsafe { DeviceBuffer::from_raw(shared.device(), shared.as_ptr(), shared.len(), shared.clone()) };
    (view(), view())
}

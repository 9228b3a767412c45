//! The devices that tests run on. `TEST_DEVICE` may be `hip` or `cuda` for the system's, and then the tests that
//! need the emulator's controls return at once. `scripts/test-cuda` sets it to `emulated-cuda`.

use std::time::{Duration, Instant};

use collectix::Element;
use collectix::device::{Device, DeviceBuffer};
use collectix_gpu_emulator::Control;

fn choice() -> String {
    std::env::var("TEST_DEVICE").unwrap_or_default()
}

pub fn is_cuda() -> bool {
    choice().ends_with("cuda")
}

pub fn emulator() -> Option<&'static Control> {
    (!matches!(&*choice(), "hip" | "cuda")).then(|| collectix_gpu_emulator::install_with(128))
}

/// On the emulator, a device that no other test has.
pub fn device() -> Device {
    let ordinal = emulator().map_or(0, |control| control.claim().ordinal());
    if is_cuda() { Device::cuda(ordinal) } else { Device::hip(ordinal) }.unwrap()
}

pub fn upload<T: Element>(device: &Device, elements: &[T]) -> DeviceBuffer<T> {
    DeviceBuffer::from_slice(device, elements).unwrap()
}

/// Differs between ranks and along the buffer, with a period that no tile has.
pub fn pattern(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index % 100_003 * 16 + rank + 1) as u32).collect()
}

pub fn wait_until(is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + crate::cluster::TIMEOUT;
    while !is_so() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(1));
    }
}

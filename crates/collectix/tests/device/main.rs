//! Calls on device buffers, through the production loader and actors.
//!
//! They run on the emulator. With `TEST_DEVICE=real` they use the system's HIP, and those that need the
//! emulator's controls return at once.

#[path = "../cluster/mod.rs"]
#[allow(dead_code, unused_imports, reason = "shared with the other tests")]
mod cluster;
mod faults;
mod mail;
mod order;
mod pinned;
mod results;

use collectix::Element;
use collectix::device::{Device, DeviceBuffer};
use collectix_hip_emulator::Control;

fn emulator() -> Option<&'static Control> {
    let is_real = std::env::var("TEST_DEVICE").is_ok_and(|device| device == "real");
    (!is_real).then(|| collectix_hip_emulator::install_with(48))
}

/// On the emulator, a device that no other test has.
fn device() -> Device {
    emulator().map_or_else(|| Device::hip(0).unwrap(), Control::claim)
}

fn upload<T: Element>(device: &Device, elements: &[T]) -> DeviceBuffer<T> {
    DeviceBuffer::from_slice(device, elements).unwrap()
}

/// Differs between ranks and along the buffer, with a period that no tile has.
fn pattern(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index % 100_003 * 16 + rank + 1) as u32).collect()
}

fn sum_of_patterns(ranks: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index % 100_003 * 16 * ranks + ranks * (ranks + 1) / 2) as u32).collect()
}

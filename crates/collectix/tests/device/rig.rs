//! The devices that tests run on: the emulator's, unless `TEST_DEVICE` is `hip` or `cuda` for the system's.
//! `scripts/test-cuda` sets it to `emulated-cuda`.

use std::io::Write;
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

/// Says that the calling test cannot run here, after which it should return.
///
/// Rust's harness counts any test that returns as passed. `scripts/check-gpu` looks for this line, and counts
/// the test as skipped.
pub fn skip(reason: &str) {
    // The harness would hide what `eprintln!` prints. One write keeps the line whole among other processes' lines.
    std::io::stderr().write_all(format!("SKIPPED: {reason}\n").as_bytes()).unwrap();
}

/// The emulator's controls, for a test that cannot do without them. On hardware this [skips](skip) the test.
pub fn emulator() -> Option<&'static Control> {
    let control = emulator_if_any();
    if control.is_none() {
        skip("it needs the emulator's controls");
    }
    control
}

/// The emulator's controls, for a test that runs on hardware too.
pub fn emulator_if_any() -> Option<&'static Control> {
    (!matches!(&*choice(), "hip" | "cuda")).then(|| collectix_gpu_emulator::install_with(256))
}

/// On the emulator, a device that no other test has.
pub fn device() -> Device {
    device_numbered(emulator_if_any().map_or(0, |control| control.claim().ordinal()))
}

pub fn device_numbered(ordinal: usize) -> Device {
    // The emulator must be installed before anything looks for HIP.
    emulator_if_any();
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

/// Whether the CUDA driver exports `function`. cudarc panics on a call of one that it does not.
#[allow(unsafe_code)]
pub fn driver_has(function: &str) -> bool {
    // SAFETY: the library is the driver, and the symbol's address is not used.
    unsafe { collectix_device::cudarc::driver::sys::culib().get::<*const ()>(function.as_bytes()) }.is_ok()
}

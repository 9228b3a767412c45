//! The safe layer, through the real loader, against the emulator.
#![allow(unsafe_code)]

mod buffers;
mod faults;
#[cfg(feature = "hip-rs")]
mod interop;
mod releases;
mod streams;

use std::time::Duration;

use collectix_device::{Device, DeviceBuffer, Direction, Event, Pinned, Stream, hip};
use collectix_gpu_emulator::Control;

const DEVICES: usize = 40;
/// Long enough for work that is not ordered after a kernel to overtake it.
const SLOW: Duration = Duration::from_millis(200);

/// The emulator, and a device that no other test uses.
fn setup() -> (&'static Control, Device) {
    let control = collectix_gpu_emulator::install_with(DEVICES);
    (control, control.claim())
}

/// Queues a copy of all of `buffer`. The emulator aborts if either side is freed too early.
fn download(stream: &Stream, buffer: &DeviceBuffer<u8>, pinned: &Pinned) -> Event {
    // SAFETY: the emulator checks the ranges, and each test waits before it reads.
    unsafe { stream.copy(pinned.as_mut_ptr(), buffer.as_ptr(), buffer.len(), Direction::ToHost) }.unwrap();
    Event::after(stream).unwrap()
}

fn until(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_probe_describes_the_runtime_and_its_devices() {
    setup();
    assert!(hip::is_available());
    let info = hip::probe().unwrap();
    assert_eq!(info.library, collectix_gpu_emulator::library_path());
    assert_eq!(info.version.to_string(), "6.3.0");
    assert_eq!(info.devices.len(), DEVICES);
    assert_eq!((info.devices[1].name.as_str(), info.devices[1].memory as u64), ("Emulated GPU 1", 16 << 30));
}

#[test]
fn a_device_is_named_by_its_ordinal() {
    setup();
    assert_eq!(Device::hip(1).unwrap().to_string(), "hip:1");
    assert_ne!(Device::hip(0), Device::hip(1));
    let reason = Device::hip(DEVICES).unwrap_err().to_string();
    assert_eq!(reason, "HIP is not available: there is no device 40; the last is 39");
}

#[test]
fn the_current_device_is_left_as_it_was_even_after_an_error() {
    let (control, device) = setup();
    let _kept = DeviceBuffer::<f32>::zeroed(&device, 4).unwrap();
    DeviceBuffer::<u8>::zeroed(&device, isize::MAX as usize).unwrap_err();
    assert_eq!(control.calls(&device, "hipMalloc"), 2);
    assert_eq!(control.current_device(), 0);
}

#[test]
fn everything_can_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<(Device, DeviceBuffer<f32>, Stream, Event, Pinned)>();
    check::<(collectix_device::DeviceError, collectix_device::Unavailable)>();
}

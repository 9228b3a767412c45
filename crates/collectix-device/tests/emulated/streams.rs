use std::time::Duration;

use collectix_device::{Device, DeviceBuffer, Direction, Event, Pinned, Stream};
use collectix_gpu_emulator::Control;

use crate::{SLOW, download, setup, until};

/// What a copy reads when it is told to wait for a slow kernel on another stream.
fn read_after_kernel(control: &Control, device: &Device) -> Vec<u8> {
    let (buffer, mut pinned) = (DeviceBuffer::zeroed(device, 4).unwrap(), Pinned::new(device, 4).unwrap());
    let (compute, copies) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
    control.fill(&compute, &buffer, &[7], SLOW);
    // The event is dropped while it is pending.
    copies.wait(&Event::after(&compute).unwrap()).unwrap();
    download(&copies, &buffer, &pinned);
    copies.synchronize().unwrap();
    pinned.as_mut_slice().to_vec()
}

#[test]
fn an_event_orders_two_streams_and_nothing_else_does() {
    let (control, device) = setup();
    assert_eq!(read_after_kernel(control, &device), [7; 4]);
    control.ignore_waits(&device, true);
    assert_eq!(read_after_kernel(control, &device), [0; 4]);
}

#[test]
fn pinned_memory_and_events_serve_any_device() {
    let ((control, first), (_, second)) = (setup(), setup());
    let (source, target) =
        (DeviceBuffer::zeroed(&first, 5).unwrap(), DeviceBuffer::zeroed(&second, 5).unwrap());
    let (out, back) = (Stream::new(&first).unwrap(), Stream::new(&second).unwrap());
    let pinned = Pinned::new(&first, 5).unwrap();
    control.fill(&out, &source, &[1, 2], SLOW);
    back.wait(&download(&out, &source, &pinned)).unwrap();
    // SAFETY: both sides have five bytes, and outlive the wait below.
    unsafe { back.copy(target.as_ptr(), pinned.as_mut_ptr(), 5, Direction::ToDevice) }.unwrap();
    back.synchronize().unwrap();
    assert_eq!(control.peek(&target), [1, 2, 1, 2, 1]);
}

#[test]
fn a_read_waits_for_the_default_stream_but_not_for_a_new_one() {
    let (control, device) = setup();
    let buffer = DeviceBuffer::zeroed(&device, 1).unwrap();
    control.fill(&Stream::default_of(&device), &buffer, &[1], Duration::from_millis(20));
    assert_eq!(buffer.to_vec().unwrap(), [1]);
    let stream = Stream::new(&device).unwrap();
    control.record_races(&device);
    control.fill(&stream, &buffer, &[2], SLOW);
    assert_eq!(buffer.to_vec().unwrap(), [1]);
    assert_eq!(control.take_races(&device).len(), 1);
    stream.synchronize().unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [2]);
}

#[test]
fn finished_events_are_used_again() {
    let (control, device) = setup();
    let stream = Stream::new(&device).unwrap();
    for _ in 0..20 {
        let event = Event::after(&stream).unwrap();
        until(|| event.is_done().unwrap());
    }
    assert_eq!(control.calls(&device, "hipEventCreateWithFlags"), 1);
}

#[test]
fn a_stream_is_destroyed_by_its_last_clone_and_never_by_a_view() {
    let (control, device) = setup();
    let stream = Stream::new(&device).unwrap();
    // SAFETY: `stream` outlives the view.
    unsafe { Stream::from_raw(&device, stream.as_raw()) }.synchronize().unwrap();
    drop(stream.clone());
    device.wait_for_releases();
    assert_eq!(control.calls(&device, "hipStreamDestroy"), 0);
    drop(stream);
    device.wait_for_releases();
    assert_eq!(control.calls(&device, "hipStreamDestroy"), 1);
}

use collectix_device::{DeviceBuffer, Event, Pinned, Stream};
use collectix_gpu_emulator::{Effect, HipError};

use crate::{download, setup, until};

#[test]
fn an_error_names_the_call_the_device_and_the_cause() {
    let (control, device) = setup();
    control.inject_call(&device, "hipHostMalloc", 2, Effect::Fail(HipError::OutOfMemory));
    let outcomes = [(); 3].map(|()| Pinned::new(&device, 8).err().map(|error| error.to_string()));
    assert_eq!(outcomes, [None, Some(format!("hipHostMalloc on {device}: hipErrorOutOfMemory")), None]);
}

#[test]
fn a_constructor_that_fails_halfway_leaks_nothing() {
    let (control, device) = setup();
    control.inject_call(&device, "hipMemcpy", 1, Effect::Fail(HipError::Unknown));
    control.inject_call(&device, "hipEventRecord", 1, Effect::Fail(HipError::Unknown));
    DeviceBuffer::from_slice(&device, &[1]).unwrap_err();
    Event::after(&Stream::default_of(&device)).unwrap_err();
    device.wait_for_releases();
    assert_eq!(["hipFree", "hipEventDestroy"].map(|name| control.calls(&device, name)), [1, 1]);
}

#[test]
fn a_failed_copy_leaves_its_device_failing_and_no_other() {
    let ((control, device), (_, other)) = (setup(), setup());
    let buffer = DeviceBuffer::from_slice(&device, &[9u8; 8]).unwrap();
    control.inject_copy(&device, 1, Effect::Fail(HipError::IllegalAddress));
    assert_eq!(buffer.to_vec().unwrap_err().name(), "hipErrorIllegalAddress");
    assert_eq!(Stream::new(&device).unwrap_err().name(), "hipErrorIllegalAddress");
    Stream::new(&other).unwrap();
    control.release(&device);
    assert_eq!(buffer.to_vec().unwrap(), [9; 8]);
}

#[test]
fn a_hung_copy_stays_half_done_until_it_is_released() {
    let (control, device) = setup();
    let (buffer, mut pinned) =
        (DeviceBuffer::from_slice(&device, &[9; 4]).unwrap(), Pinned::new(&device, 4).unwrap());
    control.inject_copy(&device, 1, Effect::Hang);
    let event = download(&Stream::default_of(&device), &buffer, &pinned);
    until(|| control.usage(&device).hanging == 1);
    assert_eq!((event.is_done(), &*pinned.as_mut_slice()), (Ok(false), &[9, 9, 0, 0][..]));
    control.release(&device);
    until(|| event.is_done().unwrap());
    assert_eq!(pinned.as_mut_slice(), [9; 4]);
}

#[test]
fn a_hung_call_holds_up_only_its_own_thread() {
    let (control, device) = setup();
    control.inject_call(&device, "hipMalloc", 1, Effect::Hang);
    std::thread::scope(|scope| {
        let hung = scope.spawn(|| DeviceBuffer::<u8>::zeroed(&device, 1));
        until(|| control.usage(&device).hanging == 1);
        DeviceBuffer::<u8>::zeroed(&device, 1).unwrap();
        assert!(!hung.is_finished());
        control.release(&device);
        hung.join().unwrap().unwrap();
    });
}

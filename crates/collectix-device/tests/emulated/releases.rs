//! Drops make no driver call. A background thread does, and an allocation waits for it only if it must.

use collectix_core::critical;
use collectix_device::{DeviceBuffer, Event, Pinned, Stream};
use collectix_gpu_emulator::{Effect, HipError};

use crate::{setup, until};

#[test]
fn drops_return_while_the_device_is_stuck_and_hold_up_no_other_device() {
    let ((control, device), (_, other)) = (setup(), setup());
    let stream = Stream::new(&device).unwrap();
    let (buffer, event) = (DeviceBuffer::<u8>::zeroed(&device, 8).unwrap(), Event::after(&stream).unwrap());
    let pinned = Pinned::new(&device, 8).unwrap();
    control.inject_call(&device, "hipFree", 1, Effect::Hang);
    // As if under a rank's lock, where a driver call panics in a debug build.
    critical::enter();
    drop((buffer, pinned, event, stream));
    critical::leave();
    until(|| control.usage(&device).hanging == 1);

    drop(DeviceBuffer::<u8>::zeroed(&other, 8).unwrap());
    until(|| control.calls(&other, "hipFree") == 1);
    control.release(&device);
    device.wait_for_releases();
    assert_eq!(
        ["hipFree", "hipHostFree", "hipStreamDestroy"].map(|name| control.calls(&device, name)),
        [1; 3]
    );
}

#[test]
fn an_allocation_on_a_full_device_waits_for_what_was_dropped() {
    let (control, device) = setup();
    control.inject_call(&device, "hipFree", 1, Effect::Hang);
    drop(DeviceBuffer::<u8>::zeroed(&device, 8).unwrap());
    until(|| control.usage(&device).hanging == 1);
    control.inject_call(&device, "hipMalloc", 1, Effect::Fail(HipError::OutOfMemory));
    std::thread::scope(|scope| {
        let allocation = scope.spawn(|| DeviceBuffer::<u8>::zeroed(&device, 8));
        until(|| control.calls(&device, "hipMalloc") == 2);
        std::thread::sleep(crate::SLOW);
        assert!(!allocation.is_finished());
        control.release(&device);
        assert_eq!(allocation.join().unwrap().unwrap().to_vec().unwrap(), [0; 8]);
    });
    assert_eq!(control.calls(&device, "hipMalloc"), 3);
}

#[test]
fn an_event_that_was_dropped_while_pending_is_destroyed_by_the_next() {
    let (control, device) = setup();
    (0..5).for_each(|_| drop(Event::after(&Stream::default_of(&device)).unwrap()));
    assert_eq!(
        ["hipEventCreateWithFlags", "hipEventDestroy"].map(|name| control.calls(&device, name)),
        [5, 4]
    );
}

#[test]
#[cfg(debug_assertions)]
#[should_panic = "a driver call may block"]
fn a_driver_call_under_a_rank_s_lock_is_caught() {
    let (_, device) = setup();
    critical::enter();
    let _ = Stream::new(&device);
}

#[test]
#[cfg(unix)]
fn a_forked_child_frees_nothing() {
    let (_, device) = setup();
    let buffer = DeviceBuffer::from_slice(&device, &[7_u8]).unwrap();
    let mut status = -1;
    // SAFETY: the child only drops the buffer, which takes no lock, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // A driver call would now panic in a debug build.
            critical::enter();
            let dropped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(buffer)));
            libc::_exit(dropped.is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!((status, buffer.to_vec().unwrap()), (0, vec![7]));
}

#[test]
fn a_process_exits_while_a_release_hangs() {
    const IS_COPY: &str = "TEST_IS_COPY";
    if std::env::var_os(IS_COPY).is_none() {
        let mut copy = std::process::Command::new(std::env::current_exe().unwrap());
        copy.args([std::thread::current().name().unwrap(), "--exact"]).env(IS_COPY, "1");
        return assert_eq!(copy.output().unwrap().status.code(), Some(7));
    }
    let (control, device) = setup();
    control.inject_call(&device, "hipFree", 1, Effect::Hang);
    drop(DeviceBuffer::<u8>::zeroed(&device, 8).unwrap());
    until(|| control.usage(&device).hanging == 1);
    std::process::exit(7);
}

//! Errors and hangs of the device. The emulator aborts the process if memory is freed under a copy.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::{Device, DeviceBuffer};
use collectix::{Error, ErrorKind, Group};
use collectix_gpu_emulator::{Control, Effect, HipError};

use crate::cluster::Link;
use crate::{device, emulator, is_cuda, pattern, upload, wait_until};

const LEN: usize = 1_000_000;

/// The errors of rank 0, on the host, and of rank 1, whose device is struck.
fn errors(device: &Device, timeout: Duration, strike: impl FnOnce()) -> [Error; 2] {
    let groups: Vec<_> = Link::Shm.groups(2).iter().map(|group| group.with_timeout(timeout)).collect();
    let buffer = upload(device, &pattern(1, LEN));
    strike();
    let (host, struck) = (groups[0].all_reduce(pattern(0, LEN), Sum), groups[1].all_reduce(buffer, Sum));
    [host.wait().unwrap_err(), struck.wait().unwrap_err()]
}

/// The runtime's names for a function and an error, given HIP's.
fn names(function: &str, error: &str, on_cuda: &str) -> [String; 2] {
    let driver = function.replace("hipHostMalloc", "cuMemHostAlloc").replace("hip", "cu");
    if is_cuda() { [driver, on_cuda.into()] } else { [function.into(), error.into()] }
}

#[test]
fn an_error_of_any_driver_call_fails_every_rank_by_its_name() {
    let Some(control) = emulator() else { return };
    for (function, nth) in [
        ("hipEventRecord", 1),
        ("hipHostMalloc", 1),
        ("hipMemcpyAsync", 2),
        ("hipEventRecord", 3),
        ("hipEventQuery", 1),
    ] {
        let device = crate::device();
        let strike = || control.inject_call(&device, function, nth, Effect::Fail(HipError::OutOfMemory));
        for error in errors(&device, crate::cluster::TIMEOUT, strike) {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Device, &[1][..]), "{error}");
            let names = names(function, "hipErrorOutOfMemory", "CUDA_ERROR_OUT_OF_MEMORY");
            assert!(names.iter().all(|name| error.to_string().contains(name)), "{error}");
        }
    }
}

#[test]
fn an_error_within_a_copy_fails_every_rank() {
    let Some(control) = emulator() else { return };
    let device = crate::device();
    let strike = || control.inject_copy(&device, 2, Effect::Fail(HipError::IllegalAddress));
    for error in errors(&device, crate::cluster::TIMEOUT, strike) {
        assert!(
            error.to_string().contains("the device of rank 1 failed")
                && error
                    .to_string()
                    .contains(&names("", "hipErrorIllegalAddress", "CUDA_ERROR_ILLEGAL_ADDRESS")[1]),
            "{error}"
        );
    }
}

#[test]
fn a_hang_is_named_and_its_buffer_is_freed_only_when_it_ends() {
    let Some(control) = emulator() else { return };
    let strikes: [fn(&Control, &Device); 2] = [
        |control, device| control.inject_copy(device, 1, Effect::Hang),
        |control, device| control.inject_call(device, "hipMemcpyAsync", 1, Effect::Hang),
    ];
    for strike in strikes {
        let device = crate::device();
        let [host, mut struck] = errors(&device, Duration::from_secs(2), || strike(control, &device));
        for error in [&host, &struck] {
            assert!(
                error.kind() == ErrorKind::Timeout
                    && error.to_string().contains("rank 1 is waiting for its device"),
                "{error}"
            );
        }
        assert!(struck.take_buffer::<DeviceBuffer<u32>>().is_none());
        assert_eq!(control.calls(&device, "hipFree"), 0);
        control.release(&device);
        wait_until(|| control.calls(&device, "hipFree") == 1);
    }
}

#[test]
fn an_aborted_call_returns_its_buffer_only_once_its_copies_have_ended() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let buffer = upload(&device, &[0_u32; 1024]);
    control.inject_copy(&device, 1, Effect::Hang);
    let (work, _sent) = (groups[0].broadcast(buffer, 1), groups[1].broadcast(vec![1_u32; 1024], 1));
    wait_until(|| control.usage(&device).hanging == 1);
    groups[0].abort();
    assert!(!work.is_completed());
    control.release(&device);
    // On a machine so slow that the copy outlasts the wait for it, there is no buffer to look at.
    let mut error = work.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Aborted);
    assert!(error.take_buffer::<DeviceBuffer<u32>>().is_none_or(|buffer| control.peek(&buffer) == [1; 1024]));
}

#[test]
fn a_call_that_fails_for_a_peer_gives_its_buffer_back() {
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let work = groups[0].all_reduce(upload(&device, &[1_u32; 4]), Sum);
    assert!(groups[1].all_reduce(vec![1_u32; 5], Sum).wait().is_err());
    assert_eq!(
        work.wait().unwrap_err().take_buffer::<DeviceBuffer<u32>>().unwrap().to_vec().unwrap(),
        [1; 4]
    );
}

#[test]
fn a_device_error_in_a_receive_fails_the_sender_too() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (crate::device(), Link::Tcp.groups(2));
    let buffer = upload(&device, &[0_u32; 8]);
    control.inject_call(&device, "hipHostMalloc", 1, Effect::Fail(HipError::OutOfMemory));
    let (sent, received) = (groups[0].send([1_u32; 8], 1, 0), groups[1].recv(buffer, 0, 0));
    assert_eq!(
        [sent.wait().unwrap_err().kind(), received.wait().unwrap_err().kind()],
        [ErrorKind::Device; 2]
    );
}

#[test]
fn an_absent_rank_is_blamed_and_not_the_devices_that_ran_ahead() {
    let (device, groups) = (crate::device(), Link::Local.groups(3));
    let buffer = || DeviceBuffer::<u32>::zeroed(&device, 3 * LEN).unwrap();
    let works = [0, 1]
        .map(|rank| groups[rank].with_timeout(Duration::from_secs(1)).all_to_all_into(buffer(), buffer()));
    for error in works.map(|work| work.wait().unwrap_err()) {
        assert!(error.to_string().contains("rank 2 is alive but has not made the call"), "{error}");
    }
}

#[test]
fn a_message_that_has_arrived_outlives_its_sender() {
    let Some(control) = emulator() else { return };
    let (device, mut groups) = (crate::device(), Link::Local.groups(2));
    let buffer = upload(&device, &[0_u32; 1024]);
    control.inject_copy(&device, 1, Effect::Hang);
    let received = groups[0].recv(buffer, 1, 0);
    groups.remove(1).send([3_u32; 1024], 0, 0).wait().unwrap();
    assert!(!received.wait_timeout(Duration::from_millis(200)));
    control.release(&device);
    assert_eq!(control.peek(&received.wait().unwrap()), [3; 1024]);
}

#[test]
fn a_hung_device_stops_neither_a_batch_from_failing_nor_the_scheduler() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let (group, other) =
        (groups[0].with_timeout(Duration::from_millis(500)), groups[0].new_group(&[0, 1]).wait().unwrap());
    let [hung, idle, abandoned] = [0; 3].map(|_| upload(&device, &[0_u32; 1024]));
    control.inject_copy(&device, 1, Effect::Hang);
    drop(group.send(abandoned, 1, 9));
    let _sent = groups[1].send([1_u32; 1024], 0, 0);
    let receives =
        [(hung, 0), (idle, 1)].map(|(buffer, tag)| collectix::Transfer::Recv { buffer, from: 1, tag });
    let mut error = group.batch(receives).wait().unwrap_err();
    let returned = error.take_buffer::<Vec<DeviceBuffer<u32>>>().unwrap();
    assert_eq!((error.kind(), returned.len()), (ErrorKind::Timeout, 1));
    assert_eq!(
        other.with_timeout(Duration::from_millis(100)).barrier().wait().unwrap_err().kind(),
        ErrorKind::Timeout
    );
    control.release(&device);
}

#[test]
fn the_next_step_after_a_refusal_on_one_rank_is_a_mismatch() {
    type Step = fn(&Group, Vec<DeviceBuffer<u32>>) -> Result<(), Error>;
    let steps: [Step; 2] = [
        |group, mut buffers| group.reduce_scatter(buffers.remove(0), Sum).wait().map(drop),
        |group, buffers| group.all_reduce_replicas(buffers, Sum).wait().map(drop),
    ];
    for step in steps {
        Link::Local.run(2, |group| {
            let device = device();
            let buffers = |len| vec![upload(&device, &vec![1; len]), upload(&device, &[1; 4])];
            if group.rank() == 1 {
                assert_eq!(step(&group, buffers(3)).unwrap_err().kind(), ErrorKind::InvalidArgument);
            }
            let error = step(&group, buffers(4)).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Mismatch && error.to_string().contains("was refused"),
                "{error}"
            );
        });
    }
}

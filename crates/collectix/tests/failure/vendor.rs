//! Ranks that fail while the others wait in the vendor's library, which is the emulator's.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::{Device, DeviceBuffer, Stream};
use collectix::{Error, ErrorKind, Group, Result};
use collectix_gpu_emulator::{Control, Effect};

use crate::check::{assert_blames, assert_prompt};
use crate::stage::{self, board, fate};

fn sum(group: &Group, device: &Device) -> Result<u32> {
    let sum = group.all_reduce(DeviceBuffer::from_slice(device, &[1 << board::me()]).unwrap(), Sum).wait()?;
    Ok(sum.to_vec().unwrap()[0])
}

/// Strikes rank 2 of 4 in the middle of a collective of the library.
fn strike(group: &Group, blow: fn() -> !) -> (&'static Control, Device, Error) {
    let control = collectix_gpu_emulator::install_with(4);
    collectix_gpu_emulator::install_collectives();
    let device = Device::hip(board::me()).unwrap();
    let patient = group.with_timeout(stage::TIMEOUT);
    assert_eq!([sum(&patient, &device).unwrap(), sum(&patient, &device).unwrap()], [15; 2]);
    board::meet("ready");
    if group.rank() == 2 {
        control.inject_call(&device, "ncclKernel", 1, Effect::Hang);
        let _work = group.all_reduce(DeviceBuffer::from_slice(&device, &[0_u32]).unwrap(), Sum);
        board::until(|| control.usage(&device).hanging == 1);
        board::meet("launched");
        blow();
    }
    let work = group.all_reduce(DeviceBuffer::from_slice(&device, &[0_u32]).unwrap(), Sum);
    board::until(|| control.calls(&device, "ncclAllReduce") == 2 || work.is_completed());
    board::meet("launched");
    (control, device, work.wait().unwrap_err())
}

#[test]
fn a_killed_rank_is_named_and_the_survivors_get_a_new_communicator() {
    stage::run(4, |group| {
        let (control, device, error) = strike(group, fate::die);
        assert_prompt("naming a rank that was killed in the vendor's library");
        assert_blames(&error, ErrorKind::PeerLost, 2, "");
        board::until(|| control.calls(&device, "ncclCommAbort") == 1);

        let survivors = group.shrink().wait().unwrap();
        assert_eq!([sum(&survivors, &device).unwrap(), sum(&survivors, &device).unwrap()], [11; 2]);
        assert_eq!(
            ["ncclCommInitRankConfig", "ncclAllReduce"].map(|name| control.calls(&device, name)),
            [2, 3]
        );
    });
}

#[test]
#[cfg(unix)]
fn a_stopped_rank_is_named_and_not_the_devices_that_wait_for_it() {
    stage::Job::new(4, stage::Link::Shm).run(|group| {
        let (.., error) = strike(&group.with_timeout(4 * crate::check::DEADLINE), fate::stop);
        assert_blames(&error, ErrorKind::Timeout, 2, crate::check::SILENT);
    });
}

#[test]
#[cfg_attr(windows, ignore = "the ranks leave by `process::exit`, which runs no exit handler there")]
fn a_rank_may_exit_once_its_stream_has_the_result() {
    stage::run_and_exit(2, |group| {
        let group = &group;
        let control = collectix_gpu_emulator::install_with(4);
        collectix_gpu_emulator::install_collectives();
        let device = Device::hip(board::me()).unwrap();
        assert_eq!([sum(group, &device).unwrap(), sum(group, &device).unwrap()], [3; 2]);
        if group.rank() == 0 {
            // This rank comes to the closing barrier late.
            control.set_collective_time(&device, Duration::from_millis(300));
            return assert_eq!(sum(group, &device).unwrap(), 3);
        }
        let stream = Stream::new(&device).unwrap();
        let work = group.all_reduce(DeviceBuffer::from_slice(&device, &[2_u32]).unwrap(), Sum);
        work.wait_on(&stream).unwrap();
        stream.synchronize().unwrap();
    });
}

//! Calls, polls and drops return while a driver call hangs. One that made that driver call itself would never return.

use collectix::ReduceOp::Sum;
use collectix::device::DeviceBuffer;
use collectix_gpu_emulator::Effect;
use futures::FutureExt;

use crate::cluster::{Link, finish};
use crate::{device, emulator, upload, wait_until};

#[test]
fn a_symmetric_allocation_waits_for_its_device_in_its_place_in_the_order() {
    let Some(control) = emulator() else { return };
    for function in ["hipMalloc", "hipMemsetAsync", "hipIpcGetMemHandle"] {
        let (groups, devices) = (Link::Local.groups(2), [device(), device()]);
        control.inject_call(&devices[0], function, 1, Effect::Hang);
        let mut works = [0, 1].map(|rank| groups[rank].symmetric_on::<u32>(&devices[rank], "test", 4));
        let later = [0, 1].map(|rank| groups[rank].all_reduce([1_u32], Sum));
        wait_until(|| control.usage(&devices[0]).hanging == 1);
        assert!(works.iter_mut().all(|work| work.now_or_never().is_none()), "{function}");
        assert!(!later[0].is_completed());

        control.release(&devices[0]);
        assert_eq!(finish(later), [[2]; 2]);
        assert_eq!(control.peek_at(finish(works)[0].as_ptr(0).unwrap(), 4), [0; 4]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn no_poll_opens_or_closes_a_peer_s_copy() {
    let Some(control) = emulator() else { return };
    crate::cluster::in_processes(2, crate::cluster::SHM, |group| {
        let device = device();
        control.inject_call(&device, "hipIpcOpenMemHandle", 1, Effect::Hang);
        let mut work = group.symmetric_on::<u32>(&device, "test", 4);
        while control.usage(&device).hanging == 0 {
            assert!((&mut work).now_or_never().is_none());
        }
        control.release(&device);
        let buffer = work.wait().unwrap();
        assert!(buffer.as_ptr(1 - group.rank()).is_some());
        group.barrier().wait().unwrap();

        control.inject_call(&device, "hipIpcCloseMemHandle", 1, Effect::Hang);
        drop(buffer);
        wait_until(|| control.usage(&device).hanging == 1);
        control.release(&device);
        group.barrier().wait().unwrap();
    });
}

#[test]
fn an_abandoned_call_s_buffer_is_freed_without_holding_up_its_rank() {
    let Some(control) = emulator() else { return };
    let (device, groups) = (device(), Link::Local.groups(2));
    control.inject_call(&device, "hipFree", 1, Effect::Hang);
    drop(groups[0].all_reduce(upload(&device, &[1_u32; 4]), Sum));
    assert_eq!(groups[1].all_reduce([1_u32; 4], Sum).wait().unwrap(), [2; 4]);
    wait_until(|| control.usage(&device).hanging == 1);

    let sums = finish(groups.iter().map(|group| group.all_reduce(upload(&device, &[2_u32; 4]), Sum)));
    assert_eq!(sums[0].to_vec().unwrap(), [4; 4]);
    control.release(&device);
}

/// The host's share of each tile takes many steps. A debug build checks how much each hold of the lock copies.
#[test]
fn a_large_host_input_reaches_a_device_output() {
    const LEN: usize = 3 << 21;
    let (device, groups) = (device(), Link::Tcp.groups(2));
    let inputs = [0, 1].map(|rank| crate::pattern(rank, LEN));
    let gather = |rank: usize| {
        groups[rank].all_gather_into(inputs[rank].clone(), DeviceBuffer::zeroed(&device, 2 * LEN).unwrap())
    };
    for (_, output) in finish([0, 1].map(gather)) {
        assert!(output.to_vec().unwrap() == inputs.concat());
    }
}

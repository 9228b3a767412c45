//! The rules about addresses, handles and devices.

use std::time::Duration;

use collectix_device::{Device, DeviceBuffer, Stream};
use collectix_gpu_emulator::install;

use crate::raw::*;
use crate::{ended_abruptly, in_child};

aborts! {
    unpinned_memory: "pinned" => |kit| copy(kit.memory, [0u8; LEN].as_ptr().addr(), LEN, TO_DEVICE, kit.stream);
    overrun_on_the_device: "bounds" => |kit| copy(kit.host, kit.memory + 1, LEN, TO_HOST, kit.stream);
    overrun_on_the_host: "bounds" => |kit| copy(kit.host + 1, kit.memory, LEN, TO_HOST, kit.stream);
    wrong_direction: "direction" => |kit| copy(kit.host, kit.memory, LEN, TO_DEVICE, kit.stream);
    host_memory_as_the_devices: "device memory" => |kit| copy(kit.host, kit.host, LEN, TO_HOST, kit.stream);

    memory_pinned_for_another_device: "pinned" => |kit| copy(kit.host, Kit::on(1).memory, LEN, TO_HOST, 0);
    memory_of_another_device: "another device" => |kit| copy(Kit::on(1).host, kit.memory, LEN, TO_HOST, 0);
    stream_of_another_device: "own device is current" => |kit| ok!(hipEventRecord(Kit::on(1).event, kit.stream));
    event_of_another_device: "stream of its own device" => |kit| ok!(hipEventRecord(kit.event, Kit::on(1).stream));

    recording_a_pending_event: "recorded again" => |kit| {
        kit.start_endless_copy();
        ok!(hipEventRecord(kit.event, kit.stream));
        ok!(hipEventRecord(kit.event, kit.stream));
    };
    freeing_device_memory_under_a_copy: "pending" => |kit| {
        kit.start_endless_copy();
        ok!(hipFree(kit.memory));
    };
    freeing_pinned_memory_under_a_copy: "pending" => |kit| {
        kit.start_endless_copy();
        ok!(hipHostFree(kit.host));
    };

    freeing_twice: "live allocation" => |kit| (0..2).for_each(|_| ok!(hipFree(kit.memory)));
    freeing_the_wrong_kind: "live allocation" => |kit| ok!(hipHostFree(kit.memory));
    destroying_a_stream_twice: "live stream" => |kit| (0..2).for_each(|_| ok!(hipStreamDestroy(kit.stream)));
    destroying_an_event_twice: "live event" => |kit| (0..2).for_each(|_| ok!(hipEventDestroy(kit.event)));
    using_an_unknown_stream: "alive" => |kit| ok!(hipStreamSynchronize(kit.event));
    using_an_unknown_event: "alive" => |kit| ok!(hipEventQuery(kit.stream));
}

#[test]
fn the_host_faults_on_device_memory() {
    let touch = || {
        let memory = Kit::on(0).memory as *const u8;
        println!("touching");
        // SAFETY: none; this process is meant to die here.
        unsafe { memory.read_volatile() };
    };
    let Some(output) = in_child(&[], touch) else { return };
    assert!(String::from_utf8_lossy(&output.stdout).contains("touching") && ended_abruptly(&output));
}

#[test]
fn the_null_stream_and_blocking_streams_wait_for_each_other() {
    let (control, device) = (install(), Device::hip(0).unwrap());
    let mut handle = std::ptr::null_mut();
    ok!(hipStreamCreate(&raw mut handle));
    // SAFETY: the stream is never destroyed.
    let (blocking, null) = (unsafe { Stream::from_raw(&device, handle) }, Stream::default_of(&device));
    let buffer = DeviceBuffer::zeroed(&device, 1).unwrap();
    for (first, second) in [(&blocking, &null), (&null, &blocking)] {
        control.fill(first, &buffer, &[1], Duration::from_millis(30));
        control.fill(second, &buffer, &[2], Duration::ZERO);
        first.synchronize().and(second.synchronize()).unwrap();
        assert_eq!(control.peek(&buffer), [2]);
    }
}

//! What holds a stream up, what waits for a whole device, and how a device fails.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use collectix_gpu_emulator::{Effect, HipError, install};

use crate::alone;
use crate::raw::*;

aborts! {
    hip_reads_the_recording_stream_in_a_query: "recording stream was destroyed" => |kit| {
        ok!(hipEventRecord(kit.event, kit.stream));
        ok!(hipStreamDestroy(kit.stream));
        ok!(hipEventQuery(kit.event));
    };
    a_flag_must_be_pinned: "flag must be" => |kit| ok!(hipStreamWaitValue32(kit.stream, kit.memory, 1u32, 0u32, 1u32));
    a_queue_exception_can_end_the_process ["HIP_EMULATOR_ABORT_ON_FAULT" = "1"]: "raises an exception" => |kit| {
        install().inject_call(&kit.device(), "kernel", 1, Effect::Fail(HipError::IllegalAddress));
        kit.add(1);
        kit.synchronize();
    };
}

#[test]
fn a_cuda_event_outlives_its_stream() {
    alone(&[], |_| {
        let (stream, event) = cuda_stream_and_event();
        ok!(cuEventRecord(event, stream));
        ok!(cuStreamDestroy_v2(stream));
        ok!(cuEventQuery(event));
    });
}

#[test]
fn hip_masks_a_flag_and_cuda_lets_it_wrap() {
    alone(&[], |kit| {
        let flag = new_flag();
        flag.store(0x100, SeqCst);
        ok!(hipStreamWaitValue32(kit.stream, flag.as_ptr(), 2u32, 0u32, 0xffu32));
        pause();
        assert!(kit.is_busy());
        flag.store(3, SeqCst);
        kit.synchronize();

        let (stream, _) = cuda_stream_and_event();
        flag.store(u32::MAX, SeqCst);
        ok!(cuStreamWaitValue32_v2(stream, flag.as_ptr(), 1u32, 0u32));
        pause();
        assert_eq!(status!(hipStreamQuery(stream)), NOT_READY);
        flag.store(1, SeqCst);
        ok!(cuStreamSynchronize(stream));
    });
}

#[test]
fn the_fifth_hip_stream_of_a_priority_is_held_up_by_the_first() {
    alone(&[], |first| {
        let [second, third, fourth, fifth, urgent] =
            [0, 0, 0, 0, -1].map(|priority| first.with_stream(priority));
        let flag = first.hold();
        for free in [second, third, fourth, urgent] {
            free.add(1);
            free.synchronize();
        }
        fifth.add(1);
        pause();
        assert!(fifth.is_busy());
        flag.store(1, SeqCst);
        fifth.synchronize();
    });
}

#[test]
fn cuda_streams_share_no_queue_and_hip_streams_need_not() {
    alone(&[("HIP_EMULATOR_HW_QUEUES", "1")], |kit| {
        kit.hold();
        let (stream, _) = cuda_stream_and_event();
        ok!(cuMemsetD8Async(kit.memory, 0u8, LEN, stream));
        ok!(cuStreamSynchronize(stream));

        install().set_hardware_queues(&kit.device(), 0);
        let independent = kit.with_stream(0);
        independent.add(1);
        independent.synchronize();
    });
}

#[test]
fn freeing_pinned_memory_waits_for_the_whole_device() {
    alone(&[], |kit| {
        let flag = kit.hold();
        let free = thread::spawn(move || ok!(hipHostFree(kit.host)));
        pause();
        assert!(!free.is_finished());
        flag.store(1, SeqCst);
        free.join().unwrap();
    });
}

#[test]
fn a_kernel_can_be_held_until_the_device_is_released() {
    alone(&[], |kit| {
        let (control, device) = (install(), kit.device());
        control.inject_call(&device, "kernel", 3, Effect::Hang);
        kit.set(0xff);
        kit.add(3);
        kit.add(10);
        until(|| control.usage(&device).hanging == 1);
        assert_eq!(kit.first_word(), 2);
        control.release(&device);
        kit.synchronize();
        assert_eq!(kit.first_word(), 12);
    });
}

#[test]
fn every_fatal_error_of_cuda_can_be_injected_and_stays() {
    use HipError::*;
    alone(&[], |kit| {
        let (stream, _) = cuda_stream_and_event();
        let errors = [
            LaunchTimeOut,
            Assert,
            HardwareStackError,
            IllegalInstruction,
            MisalignedAddress,
            InvalidAddressSpace,
            InvalidPc,
            TensorMemoryLeak,
        ];
        for (error, code) in errors.into_iter().zip([702, 710, 714, 715, 716, 717, 718, 721]) {
            install().inject_call(&kit.device(), "kernel", 1, Effect::Fail(error));
            ok!(cuMemsetD8Async(kit.memory, 0u8, LEN, stream));
            assert_eq!(status!(cuStreamSynchronize(stream)), code);
            assert_eq!(status!(cuMemsetD8Async(kit.memory, 0u8, LEN, stream)), code);
            install().release(&kit.device());
        }
    });
}

#[test]
fn only_a_device_that_is_used_gains_a_context() {
    alone(&[("HIP_EMULATOR_DEVICES", "3")], |_| {
        let contexts = || [0, 1, 2].map(|ordinal| install().has_context(ordinal));
        ok!(hipSetDevice(1));
        assert_eq!(contexts(), [true, false, false]);
        ok!(cuDevicePrimaryCtxRetain(&mut 0usize, 2));
        assert_eq!(contexts(), [true, false, true]);
    });
}

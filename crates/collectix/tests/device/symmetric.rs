//! Symmetric buffers in device memory.

use std::time::Duration;

use collectix::Compare::{AtLeast, Equal};
use collectix::device::{Device, DeviceBuffer, Stream};
use collectix::{DeviceSymmetric, ErrorKind, Group, Strided, Transport};
use collectix_gpu_emulator::{Effect, HipError};

use crate::cluster::{Link, SHM, finish, in_processes};
use crate::kernels::Kernels;
use crate::{device, emulator, emulator_if_any, pattern, upload};

fn allocate(groups: &[Group], devices: &[Device], len: usize) -> Vec<DeviceSymmetric<u32>> {
    finish(groups.iter().zip(devices).map(|(group, device)| group.symmetric_on(device, "test", len)))
}

fn read(buffer: &DeviceSymmetric<u32>, rank: usize) -> Vec<u32> {
    let target = DeviceBuffer::zeroed(buffer.device(), buffer.len()).unwrap();
    buffer.get(target, rank, 0).wait().unwrap().to_vec().unwrap()
}

#[test]
fn puts_and_gets_give_the_same_within_a_host_and_between_hosts() {
    const LEN: usize = 700_001;
    let devices = [device(), device()];
    for link in [Link::Local, Link::Tcp] {
        let (copies, mut expected) = (allocate(&link.groups(2), &devices, LEN), vec![0; LEN]);
        assert!(link == Link::Local || copies[0].as_ptr(1).is_none());
        for (start, block, stride, blocks) in
            [(0, LEN, LEN, 1), (LEN, 0, 0, 0), (3, 1, 2, 9), (5, 9001, 9973, 70)]
        {
            let (data, place) = (pattern(start, block * blocks), Strided::new(start, block, stride));
            for (index, value) in data.iter().enumerate() {
                expected[start + index / block * stride + index % block] = *value;
            }
            let put = copies[0].put(upload(&devices[0], &data), 1, place);
            let got = copies[0].get(upload(&devices[0], &vec![0; data.len()]), 1, place).wait().unwrap();
            assert!(got.to_vec().unwrap() == data, "{place:?} over {link:?}");
            put.wait().unwrap();
        }
        assert!(read(&copies[1], 1) == expected && read(&copies[0], 0) == [0; LEN]);
    }
}

#[test]
fn a_signal_follows_its_put_and_the_kernel_before_that() {
    let devices = [device(), device()];
    if let Some(control) = emulator_if_any() {
        control.set_jitter(&devices[1], Duration::from_millis(20));
    }
    for link in [Link::Local, Link::Tcp] {
        let (groups, stream) = (link.groups(2), Stream::new(&devices[0]).unwrap());
        let (copies, flags) = (
            allocate(&groups, &devices, 1024),
            finish(groups.iter().map(|group| group.symmetric("flags", 1))),
        );
        let (source, ordered) = (upload(&devices[0], &[0_u32; 1024]), copies[0].after(&stream));
        // SAFETY: it is read only after the signal, while the symmetric buffer lives.
        #[allow(unsafe_code)]
        let target = unsafe { DeviceBuffer::from_raw(&devices[1], copies[1].as_ptr(1).unwrap(), 1024, ()) };
        let kernels = Kernels::on(&stream);
        kernels.fill(&source, 7, Duration::from_millis(100));
        let put = ordered.put_signal(source, 1, 0, flags[0].set(0, 1));
        flags[1].blocking().wait_until(0, Equal(1)).unwrap();
        assert_eq!(target.to_vec().unwrap(), [7; 1024]);

        let source = put.wait().unwrap();
        kernels.fill(&source, 8, Duration::from_millis(100));
        let signal = ordered.put_signal([], 1, 0, flags[0].add(0, 1));
        flags[1].blocking().wait_until(0, Equal(2)).unwrap();
        assert_eq!(source.to_vec().unwrap(), [8; 1024]);
        signal.wait().unwrap();
    }
}

#[test]
fn processes_of_one_host_reach_each_other_s_copies_with_no_staging() {
    for transport in [SHM, Transport::Tcp] {
        in_processes(3, transport, |group| {
            let (device, next, previous) = (device(), (group.rank() + 1) % 3, (group.rank() + 2) % 3);
            let inbox = group.symmetric_on::<u32>(&device, "inbox", 5000).wait().unwrap();
            let flags = group.symmetric("flags", 1).wait().unwrap();
            inbox
                .put_signal(upload(&device, &pattern(group.rank(), 5000)), next, 0, flags.add(0, 1))
                .wait()
                .unwrap();
            flags.blocking().wait_until(0, AtLeast(1)).unwrap();
            assert!(read(&inbox, group.rank()) == pattern(previous, 5000));
            group.barrier().wait().unwrap();

            let is_direct = transport != Transport::Tcp && cfg!(target_os = "linux");
            assert_eq!(inbox.as_ptr(next).is_some(), is_direct);
            if let (Some(control), Some(theirs)) = (emulator_if_any(), inbox.as_ptr(next)) {
                assert!(control.peek_at(theirs, 5000) == pattern(group.rank(), 5000));
                assert_eq!(control.usage(&device).pinned_peak, 0);
            }
            group.barrier().wait().unwrap();
        });
    }
}

/// The emulator aborts a process that frees memory which another has open.
#[test]
#[cfg(target_os = "linux")]
fn a_copy_is_freed_only_when_its_importers_have_closed_it() {
    let Some(control) = emulator() else { return };
    in_processes(2, SHM, |group| {
        let (device, barrier) = (device(), || group.barrier().wait().unwrap());
        let buffer = group.symmetric_on::<u32>(&device, "buffer", 16).wait().unwrap();
        barrier();
        let kept = (group.rank() == 0).then_some(buffer);
        barrier();
        if let Some(buffer) = &kept {
            let error = buffer.put(upload(&device, &[1; 16]), 1, 0).wait().unwrap_err();
            assert!(error.to_string().contains("rank 1 has freed its copy"), "{error}");
            assert_eq!(control.peek_at(buffer.as_ptr(1).unwrap(), 16), [0; 16]);
        } else {
            std::thread::sleep(Duration::from_millis(250));
            assert_eq!(control.calls(&device, "hipFree"), 0);
        }
        barrier();
        drop(kept);
        crate::wait_until(|| control.calls(&device, "hipFree") == 2 - group.rank());
        barrier();
    });
}

#[test]
fn a_device_error_at_the_target_is_named_and_raises_no_signal() {
    let Some(control) = emulator() else { return };
    let (groups, devices) = (Link::Tcp.groups(2), [device(), device()]);
    let (copies, flags) =
        (allocate(&groups, &devices, 8), finish(groups.iter().map(|group| group.symmetric("flags", 1))));
    control.inject_copy(&devices[1], 1, Effect::Fail(HipError::IllegalAddress));
    let _put = copies[0].put_signal(upload(&devices[0], &[1; 8]), 1, 0, flags[0].set(0, 1));
    for flags in &flags {
        let error = flags.blocking().wait_until(0, Equal(1)).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Device, &[1][..]), "{error}");
    }
}

#[test]
fn host_and_device_memory_are_not_mixed() {
    let (groups, devices) = (Link::Local.groups(1), [device()]);
    let (on_device, on_host) =
        (allocate(&groups, &devices, 4).remove(0), groups[0].symmetric::<u32>("host", 4).wait().unwrap());
    assert!(
        on_device.put([1; 4], 0, 0).wait().unwrap_err().to_string().contains("the other side must be on")
    );
    assert!(
        on_host
            .put(upload(&devices[0], &[1; 4]), 0, 0)
            .wait()
            .unwrap_err()
            .to_string()
            .contains("in host memory")
    );
}

#[test]
fn puts_find_their_buffer_after_one_rank_has_had_no_memory() {
    let Some(control) = emulator() else { return };
    let (devices, groups) = ([device(), device()], Link::Tcp.groups(2));
    control.inject_call(&devices[1], "hipMalloc", 1, Effect::Fail(HipError::OutOfMemory));
    let works = [0, 1].map(|rank| groups[rank].symmetric_on::<u32>(&devices[rank], "test", 4));
    works.into_iter().for_each(|work| assert_eq!(work.wait().unwrap_err().ranks(), [1]));

    let [first, second] = [(); 2].map(|()| allocate(&groups, &devices, 4));
    first[0].put(upload(&devices[0], &[7; 4]), 1, 0).wait().unwrap();
    assert_eq!([read(&first[0], 1), read(&first[1], 1), read(&second[1], 1)], [[7; 4], [7; 4], [0; 4]]);
}

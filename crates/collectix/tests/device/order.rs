//! Calls and the user's streams.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::{Device, Stream};
use collectix_gpu_emulator::{Control, Effect};

use crate::cluster::{Link, finish};
use crate::kernels::{Kernels, alias};
use crate::{emulator, pattern, sum_of_patterns, upload};

const KERNEL: Duration = Duration::from_millis(150);

/// Reduces a buffer that a slow kernel on `stream` is still to fill with tens, with a peer's ones.
fn sum_behind_kernel(stream: &Stream, is_named: bool) -> Vec<u32> {
    let (groups, buffer) = (Link::Local.groups(2), upload(stream.device(), &[0_u32; 4]));
    let kernels = Kernels::on(stream);
    kernels.fill(&buffer, 10, KERNEL);
    let group = if is_named { groups[0].after(stream) } else { groups[0].clone() };
    let work = group.all_reduce(buffer, Sum);
    let sum = groups[1].all_reduce(vec![1; 4], Sum).wait().unwrap();
    let _buffer = work.wait().unwrap();
    stream.synchronize().unwrap();
    sum
}

#[test]
fn a_call_starts_after_the_work_queued_on_its_stream() {
    let device = crate::device();
    assert_eq!(sum_behind_kernel(&Stream::new(&device).unwrap(), true), [11; 4]);
    assert_eq!(sum_behind_kernel(&Stream::default_of(&device), false), [11; 4]);
}

#[test]
fn a_call_that_waits_for_its_stream_holds_up_no_other() {
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let (others, stream) =
        (finish(groups.iter().map(|group| group.split(0, 0))), Stream::new(&device).unwrap());
    let (slow, quick) = (upload(&device, &[0_u32; 4]), [1, 2].map(|value| upload(&device, &[value; 4])));
    let (kernels, ones) = (Kernels::on(&stream), upload(&device, &[1; 4]));
    kernels.fill(&slow, 10, Duration::from_secs(3));
    let held = [groups[0].after(&stream).all_reduce(slow, Sum), groups[1].all_reduce(ones, Sum)];
    let sums = finish(others.iter().zip(quick).map(|(group, buffer)| group.all_reduce(buffer, Sum)));
    assert!(!held[0].is_completed());
    assert_eq!(sums[0].to_vec().unwrap(), [3_u32; 4]);
    assert_eq!(finish(held)[0].to_vec().unwrap(), [11; 4]);
}

/// What a kernel that fills sevens after `wait_on` leaves in a buffer whose last copy is held up. If
/// the stream did not wait, that copy lands on top of it.
fn kernel_after_wait_on(control: &Control, device: &Device) -> Vec<u32> {
    let (groups, stream, buffer) =
        (Link::Local.groups(2), Stream::new(device).unwrap(), upload(device, &[0_u32; 1024]));
    let (buffer, alias) = alias(buffer);
    control.inject_copy(device, 1, Effect::Hang);
    let (work, sent) = (groups[0].broadcast(buffer, 1), groups[1].broadcast(vec![1_u32; 1024], 1));
    work.wait_on(&stream).unwrap();
    assert!(!work.is_completed(), "the host does not wait for the copy");
    control.fill(&stream, &alias, &[7], Duration::ZERO);
    let deadline = std::time::Instant::now() + 4 * KERNEL;
    while control.peek(&alias)[1023] != 7 && std::time::Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    control.release(device);
    let (buffer, _) = (work.wait().unwrap(), sent.wait().unwrap());
    stream.synchronize().unwrap();
    control.peek(&buffer)
}

#[test]
fn a_stream_can_be_made_to_wait_for_the_result() {
    let Some(control) = emulator() else { return };
    assert_eq!(kernel_after_wait_on(control, &crate::device()), [7; 1024]);
}

#[test]
fn without_the_event_wait_that_stream_races_the_copy() {
    let Some(control) = emulator() else { return };
    let device = crate::device();
    control.ignore_waits(&device, true);
    assert_ne!(kernel_after_wait_on(control, &device), [7; 1024]);
}

/// The buffer has several tiles, so that its last copy is still running when `wait_on` returns.
#[test]
fn work_queued_after_wait_on_sees_the_whole_result() {
    const LEN: usize = 3_000_001;
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let (stream, seen) = (Stream::new(&device).unwrap(), upload(&device, &vec![0; LEN]));
    let (buffer, alias) = alias(upload(&device, &pattern(0, LEN)));
    let kernels = Kernels::on(&stream);
    let (work, peer) = (groups[0].all_reduce(buffer, Sum), groups[1].all_reduce(pattern(1, LEN), Sum));
    work.wait_on(&stream).unwrap();
    kernels.copy(&alias, &seen);
    stream.synchronize().unwrap();
    assert!(seen.to_vec().unwrap() == sum_of_patterns(2, LEN));
    work.wait().unwrap();
    peer.wait().unwrap();
}

#[test]
fn wait_on_reports_a_call_that_has_failed() {
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let work = groups[0].all_reduce(upload(&device, &[1_u32; 4]), Sum);
    groups[1].abort();
    assert_eq!(work.wait_on(&Stream::new(&device).unwrap()).unwrap_err().ranks(), [1]);
}

#[test]
fn derived_groups_keep_the_stream() {
    let (device, alone) = (crate::device(), Link::Local.groups(1).remove(0));
    let stream = Stream::new(&device).unwrap();
    let (parent, kernels) = (alone.after(&stream), Kernels::on(&stream));
    for group in
        finish([parent.split(0, 0), parent.new_group(&[0])]).into_iter().chain(finish([parent.shrink()]))
    {
        let buffer = upload(&device, &[0_u32; 4]);
        kernels.fill(&buffer, 10, KERNEL);
        assert_eq!(group.all_gather(buffer).wait().unwrap(), [10; 4]);
    }
}

#[test]
fn messages_that_wait_for_their_stream_hold_up_none_in_host_memory() {
    let (device, groups) = (crate::device(), Link::Local.groups(2));
    let stream = Stream::new(&device).unwrap();
    let [sent, arrived, received] = [(); 3].map(|()| upload(&device, &[0_u32; 4]));
    let kernels = Kernels::on(&stream);
    kernels.fill(&sent, 10, Duration::from_secs(3));
    let slow = [groups[0].after(&stream).send(sent, 1, 0), groups[1].recv(arrived, 0, 0)];
    let (early, held) = (groups[0].send([5_u32; 4], 1, 1), groups[1].after(&stream).recv(received, 0, 1));
    let quick = finish([groups[0].send(vec![7_u32; 50_000], 1, 2), groups[1].recv(vec![0; 50_000], 0, 2)]);
    assert!(quick[1] == [7; 50_000] && !slow[1].is_completed() && !held.is_completed());
    assert_eq!(
        [finish(slow)[1].to_vec().unwrap(), held.wait().unwrap().to_vec().unwrap()],
        [[10; 4], [5; 4]]
    );
    early.wait().unwrap();
}

//! Device buffers get what host buffers get, whose results the API's tests compare with a reference.

use collectix::ReduceOp::{Avg, Max, PreMulSum, Sum};
use collectix::device::{Device, DeviceBuffer};
use collectix::{Algorithm, Buffer, BufferMut, Codec, Elements, ElementsMut, ErrorKind, Group, Result, bf16};

use crate::cluster::{Link, finish};
use crate::{device, emulator_if_any, pattern, sum_of_patterns, upload};

/// Lets one call site take a buffer of either kind.
enum Either {
    Host(Vec<u32>),
    Device(DeviceBuffer<u32>),
}

impl Either {
    fn new(device: Option<&Device>, elements: Vec<u32>) -> Self {
        device.map(|device| Self::Device(upload(device, &elements))).unwrap_or(Self::Host(elements))
    }

    fn into_vec(self) -> Vec<u32> {
        match self {
            Self::Host(elements) => elements,
            Self::Device(buffer) => buffer.to_vec().unwrap(),
        }
    }
}

impl Buffer for Either {
    type Element = u32;

    fn elements(&self) -> Elements<'_, u32> {
        match self {
            Self::Host(elements) => elements.elements(),
            Self::Device(buffer) => buffer.elements(),
        }
    }
}

impl BufferMut for Either {
    fn elements_mut(&mut self) -> ElementsMut<'_, u32> {
        match self {
            Self::Host(elements) => elements.elements_mut(),
            Self::Device(buffer) => buffer.elements_mut(),
        }
    }
}

const CALLS: usize = 19;

/// Makes one of the calls with parts of about `len` elements, and returns all its buffers afterwards.
fn call(group: &Group, which: usize, len: usize, [from, to]: [Option<&Device>; 2]) -> Result<Vec<Vec<u32>>> {
    let (me, size, root) = (group.rank(), group.size(), group.size() - 1);
    let input = |len| Either::new(from, pattern(me, len));
    let output = |len| Either::new(to, pattern(me + 7, len));
    let lengths: Vec<usize> = (0..size).map(|rank| (rank + 1) % 3 * len).collect();
    let (whole, own, total) = (len * size, lengths[me], lengths.iter().sum());
    let pair = |(input, output)| vec![input, output];
    let lists = |(inputs, outputs): (Vec<_>, Vec<_>)| inputs.into_iter().chain(outputs).collect();
    let buffers: Vec<Either> = match which {
        0 => vec![group.all_reduce(input(whole + 1), Sum).wait()?],
        1 => vec![group.reduce(input(whole), Avg, root).wait()?],
        2 => vec![group.broadcast(input(whole), root).wait()?],
        3 => vec![group.scan(input(whole), Sum).wait()?],
        4 => vec![group.exclusive_scan(input(whole), Max).wait()?],
        5 => pair(group.all_gather_into(input(len), output(whole)).wait()?),
        6 => pair(group.gather_into(input(len), output(whole), root).wait()?),
        7 => pair(group.scatter_into(input(whole), output(len), root).wait()?),
        8 => pair(group.reduce_scatter_into(input(whole), output(len), Sum).wait()?),
        9 => pair(group.all_to_all_into(input(whole), output(whole)).wait()?),
        10 => pair(group.all_gather_uneven_into(input(own), output(total), &lengths).wait()?),
        11 => pair(group.gather_uneven_into(input(own), output(total), &lengths, root).wait()?),
        12 => pair(group.scatter_uneven_into(input(total), output(own), &lengths, root).wait()?),
        13 => pair(group.reduce_scatter_uneven_into(input(total), output(own), &lengths, Avg).wait()?),
        14 => pair(
            group
                .all_to_all_uneven_into(input(total), output(own * size), &lengths, &vec![own; size])
                .wait()?,
        ),
        15 => group.all_reduce_coalesced(vec![input(3), output(whole), input(0), input(len)], Sum).wait()?,
        16 => lists(
            group
                .all_gather_coalesced(vec![input(len), output(2)], vec![output(whole), input(2 * size)])
                .wait()?,
        ),
        17 => lists(
            group
                .reduce_scatter_coalesced(vec![output(size), input(whole)], vec![input(1), output(len)], Sum)
                .wait()?,
        ),
        _ => vec![Either::Host(group.all_gather(input(len)).wait()?)],
    };
    Ok(buffers.into_iter().map(Either::into_vec).collect())
}

/// Returns whether the call could be made at all.
fn compare(group: &Group, which: usize, len: usize, places: [Option<&Device>; 2]) -> bool {
    let expected = match call(group, which, len, [None, None]) {
        Err(error) if error.kind() == ErrorKind::InvalidArgument => return false,
        result => result.unwrap(),
    };
    assert!(call(group, which, len, places).unwrap() == expected, "call {which} of {len} in {places:?}");
    true
}

#[test]
fn every_call_takes_device_buffers_on_every_link() {
    let device = device();
    // Within a host the last length takes two tiles, and between hosts that does.
    for (link, longest) in [(Link::Local, 50_000), (Link::Shm, 50_000), (Link::Tcp, 360_000)] {
        link.run(3, |group| {
            for (which, len) in (0..CALLS).flat_map(|which| [0, 5, longest].map(|len| (which, len))) {
                assert!(compare(&group, which, len, [Some(&device); 2]));
            }
        });
    }
}

#[test]
fn ranks_inputs_and_outputs_may_each_be_anywhere() {
    let (one, other) = (device(), device());
    let places = [[Some(&one), None], [None, None], [None, Some(&other)], [Some(&one), Some(&other)]];
    Link::Local.run(4, |group| {
        for (which, turn) in (0..CALLS).flat_map(|which| [(which, 0), (which, 2)]) {
            assert!(compare(&group, which, 70_001, places[(group.rank() + turn) % 4]));
        }
    });
}

#[test]
fn every_algorithm_runs_on_device_buffers() {
    let device = device();
    Link::Local.run(5, |group| {
        for &algorithm in Algorithm::ALL.iter().filter(|&&algorithm| algorithm != Algorithm::Dissemination) {
            let forced = group.with_algorithm(algorithm);
            let ran = (0..10).filter(|&which| compare(&forced, which, 30_011, [Some(&device); 2])).count();
            assert!(ran > 0, "{algorithm}");
        }
    });
}

#[test]
fn a_buffer_of_more_tiles_than_a_call_holds_is_exact() {
    let (device, len) = (device(), 3_000_001);
    let groups = Link::Shm.groups(2);
    for sum in
        finish(groups.iter().map(|group| group.all_reduce(upload(&device, &pattern(group.rank(), len)), Sum)))
    {
        assert!(sum.to_vec().unwrap() == sum_of_patterns(2, len));
    }
}

#[test]
fn replicas_on_several_devices_all_join_and_all_get_the_result() {
    let (devices, len) = ([device(), device(), device()], 200_003);
    Link::Shm.run(2, |group| {
        let replicas =
            (0..3).map(|index| upload(&devices[index], &pattern(3 * group.rank() + index, len))).collect();
        for replica in group.all_reduce_replicas(replicas, Sum).wait().unwrap() {
            assert!(replica.to_vec().unwrap() == sum_of_patterns(6, len));
        }
    });
}

#[test]
fn narrow_replicas_are_averaged_over_all_and_rounded_once() {
    let device = device();
    Link::Local.run(2, |group| {
        // In bf16, 256 + 1 is 256: only a wide sum keeps the ones.
        let values = if group.rank() == 0 { [256.0, 1.0, 1.0] } else { [1.0, 1.0, 4.0] };
        let replicas = values.map(|value| upload(&device, &[bf16::from_f32(value); 9])).into();
        for replica in group.all_reduce_replicas(replicas, Avg).wait().unwrap() {
            assert_eq!(replica.to_vec().unwrap(), [bf16::from_f32(44.0); 9]);
        }
    });
}

#[test]
fn replicas_that_do_not_fit_are_refused_or_are_a_mismatch() {
    let (device, groups) = (device(), Link::Local.groups(2));
    let on_device = |lengths: &[usize]| {
        lengths.iter().map(|&len| Either::new(Some(&device), vec![1; len])).collect::<Vec<_>>()
    };
    let refused = [
        (Vec::new(), Sum, "0 replicas"),
        (on_device(&[2, 3]), Sum, "differ in length"),
        (on_device(&[2]), PreMulSum(2.0), "premultiplied"),
        (vec![Either::Host(vec![1])], Sum, "not on a device"),
    ];
    for (replicas, op, reason) in refused {
        let error = groups[0].all_reduce_replicas(replicas, op).wait().err().unwrap();
        assert!(error.to_string().contains(reason), "{error}");
    }
    let works = [
        groups[0].all_reduce_replicas(on_device(&[4, 4]), Sum),
        groups[1].all_reduce_replicas(on_device(&[4]), Sum),
    ];
    assert_eq!(works.map(|work| work.wait().err().unwrap().kind()), [ErrorKind::Mismatch; 2]);
}

#[test]
fn a_dropped_work_still_finishes_for_its_peer() {
    let (device, len, groups) = (device(), 400_000, Link::Local.groups(2));
    drop(groups[0].all_reduce(upload(&device, &pattern(0, len)), Sum));
    assert!(groups[1].all_reduce(pattern(1, len), Sum).wait().unwrap() == sum_of_patterns(2, len));
    assert!(emulator_if_any().is_none_or(|control| control.calls(&device, "hipDeviceSynchronize") == 0));
}

#[test]
fn any_byte_that_a_kernel_left_reaches_the_host_as_a_valid_bool() {
    let device = device();
    let bytes = upload(&device, &[0_u8, 1, 2, 255]);
    #[allow(unsafe_code)]
    // SAFETY: the bytes are a device allocation that the new buffer owns.
    let flags = unsafe { DeviceBuffer::<bool>::from_raw(&device, bytes.as_ptr().cast(), 4, bytes) };
    let gathered = Link::Local.groups(1)[0].all_gather(flags).wait().unwrap();
    assert_eq!(bytemuck::cast_slice::<bool, u8>(&gathered), [0, 1, 1, 1]);
}

#[test]
fn compressed_calls_get_the_bits_that_host_buffers_get() {
    const LEN: usize = 3 * 100_003;
    let (groups, devices) = (Link::Local.groups(3), [(); 3].map(|()| device()));
    let term = |rank: usize| Vec::from_iter(pattern(rank, LEN).into_iter().map(|value| (value as f32).sin()));
    let on_device = |group: &Group| upload(&devices[group.rank()], &term(group.rank()));
    for &codec in Codec::ALL {
        let groups = Vec::from_iter(groups.iter().map(|group| group.compressed(codec)));
        let expected = finish(groups.iter().map(|group| group.all_reduce(term(group.rank()), Avg)));
        let sums = finish(groups.iter().map(|group| group.all_reduce(on_device(group), Avg)));
        assert!(sums.iter().map(|sum| sum.to_vec().unwrap()).eq(expected));

        let expected = finish(groups.iter().map(|group| group.reduce_scatter(term(group.rank()), Sum)));
        let part = |group: &Group| upload(&devices[group.rank()], &vec![0_f32; LEN / 3]);
        let parts =
            finish(groups.iter().map(|group| group.reduce_scatter_into(on_device(group), part(group), Sum)));
        assert!(parts.iter().map(|(_, part)| part.to_vec().unwrap()).eq(expected));
    }
}

//! Symmetric memory in host memory. Every link must give the same results.

#[path = "../litmus/mod.rs"]
mod litmus;

use std::time::Duration;

use collectix::Compare::*;
use collectix::{Element, ErrorKind, Group, ReduceOp, Strided, Symmetric, Transport, bf16};
use futures::executor::block_on;

use crate::cluster::{SHM, finish, in_processes, on_every_link, with_every_link};

fn allocate<T: Element + bytemuck::Pod>(groups: &[Group], len: usize) -> Vec<Symmetric<T>> {
    finish(groups.iter().map(|group| group.symmetric("test", len)))
}

#[test]
fn the_ordering_model_holds_over_every_link() {
    on_every_link(3, |group| block_on(litmus::all(&group, 20)).unwrap());
}

#[test]
fn the_ordering_model_holds_between_processes() {
    in_processes(3, SHM, |group| block_on(litmus::all(&group, 500)).unwrap());
    in_processes(3, Transport::Tcp, |group| block_on(litmus::all(&group, 50)).unwrap());
}

#[test]
fn puts_and_gets_of_any_length_need_no_call_of_the_target() {
    const LEN: usize = 700_003;
    with_every_link(2, |groups| {
        let (copies, mut expected) = (allocate::<u32>(&groups, LEN), vec![0; LEN]);
        for (at, len) in [(0, LEN), (LEN, 0), (5, 1), (LEN - 4099, 4099)] {
            let data = Vec::from_iter((0..len).map(|index| (index * 7 + at + 1) as u32));
            expected[at..at + len].copy_from_slice(&data);
            copies[0].blocking().put(&data, 1, at).unwrap();
            assert!(copies[0].get(vec![0; len], 1, at).wait().unwrap() == data, "{len} at {at}");
        }
        assert!(copies[1].to_vec().unwrap() == expected && copies[0].to_vec().unwrap() == [0; LEN]);
    });
}

#[test]
fn strided_accesses_touch_only_their_blocks() {
    with_every_link(2, |groups| {
        for (start, block, stride, blocks) in [(1, 1, 3, 5), (0, 2, 2, 4), (7, 1000, 1003, 400)] {
            let len = start + (blocks - 1) * stride + block;
            let (copies, place) = (allocate::<u16>(&groups, len), Strided::new(start, block, stride));
            let data = Vec::from_iter((0..block * blocks).map(|index| (index % 9973 + 1) as u16));
            copies[1].put(data.clone(), 0, place).wait().unwrap();
            assert!(copies[1].get(vec![0; data.len()], 0, place).wait().unwrap() == data);
            let mut expected = vec![0; len];
            for (index, value) in data.into_iter().enumerate() {
                expected[start + index / block * stride + index % block] = value;
            }
            assert!(copies[0].to_vec().unwrap() == expected);
        }
    });
}

#[test]
fn atomics_return_what_was_there_and_leave_their_neighbours() {
    with_every_link(2, |groups| {
        let copies = allocate::<i32>(&groups, 3);
        let words = &copies[0];
        let found = finish([
            words.fetch_add(-1, 1, 1),
            words.fetch_add(13, 1, 1),
            words.fetch_and(6, 1, 1),
            words.fetch_or(3, 1, 1),
            words.fetch_xor(-1, 1, 1),
            words.compare_swap(0, 9, 1, 1),
            words.compare_swap(-8, 5, 1, 1),
            words.swap(i32::MIN, 1, 1),
        ]);
        assert_eq!(
            (found, copies[1].to_vec().unwrap()),
            (vec![0, -1, 12, 4, 7, -8, -8, 5], vec![0, i32::MIN, 0])
        );
    });
}

#[test]
fn concurrent_atomics_each_see_another_value() {
    on_every_link(4, |group| {
        let counter = group.symmetric::<u64>("counter", 1).wait().unwrap();
        let mut tickets =
            group.all_gather(finish((0..600).map(|_| counter.fetch_add(1, 0, 0)))).wait().unwrap();
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..2400));
    });
}

#[test]
fn a_wait_ends_only_when_its_comparison_holds() {
    with_every_link(2, |groups| {
        let flags = allocate::<u64>(&groups, 4);
        let set = |at, value| {
            flags[0].blocking().put_signal(&[], 1, 0, flags[0].set(at, value)).unwrap();
            flags[0].quiet().wait().unwrap();
        };
        for (compare, unmet, met) in [
            (Equal(5), 6, 5),
            (NotEqual(5), 5, 4),
            (Greater(5), 5, 6),
            (AtLeast(5), 4, 5),
            (Less(5), 5, 4),
            (AtMost(5), 6, 5),
        ] {
            set(0, unmet);
            let wait = flags[1].wait_until(0, compare);
            assert!(!wait.wait_timeout(Duration::from_millis(5)), "{compare:?}");
            set(0, met);
            assert_eq!(wait.wait().unwrap(), met);
        }
        let any = flags[1].wait_until_any(&[1, 3], Equal(7));
        set(2, 7);
        assert!(!any.is_completed());
        set(3, 7);
        assert_eq!(any.wait().unwrap(), (3, 7));
    });
}

#[test]
fn ranks_that_disagree_on_size_type_or_order_get_an_error() {
    type Allocate = fn(&Group) -> collectix::Error;
    let others: [(Allocate, &str); 3] = [
        (|group| group.symmetric::<f32>("a", 9).wait().unwrap_err(), "symmetric(9 × f32)"),
        (|group| group.symmetric::<u32>("a", 8).wait().unwrap_err(), "symmetric(8 × u32)"),
        (|group| group.symmetric::<f32>("b", 8).wait().unwrap_err(), "a buffer's name"),
    ];
    for (other, words) in others {
        let groups = collectix::local(2).unwrap();
        let first = groups[0].symmetric::<f32>("a", 8);
        for error in [other(&groups[1]), first.wait().unwrap_err()] {
            assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn bad_arguments_are_refused_and_harm_nothing() {
    with_every_link(2, |groups| {
        let (data, flags) = (allocate::<u8>(&groups, 8), allocate::<u64>(&groups, 1));
        let strangers = allocate::<u64>(&finish(groups.iter().map(|group| group.split(0, 0))), 1);
        let calls = data[0].blocking();
        for (refused, words) in [
            (calls.put(&[1; 4], 1, 5), "4 elements from 5 on go beyond"),
            (calls.put(&[1], 1, usize::MAX), "go beyond"),
            (calls.get(&mut [0; 4], 1, Strided::new(0, 1, 3)), "at a stride of 3"),
            (calls.put(&[1; 3], 1, Strided::new(0, 2, 2)), "no whole blocks of 2"),
            (calls.put(&[1; 4], 1, Strided::new(0, 2, 1)), "overlap"),
            (calls.put(&[1], 2, 0), "the last rank is 1"),
            (calls.put_signal(&[1], 1, 0, flags[0].set(1, 1)), "has no element 1"),
            (calls.put_signal(&[1], 1, 0, strangers[0].set(0, 1)), "another group"),
            (data[0].put([1], 7, 0).wait().map(drop), "the last rank is 1"),
            (flags[0].fetch_add(1, 1, 1).wait().map(drop), "has no element 1"),
            (flags[0].wait_until_any(&[], Equal(0)).wait().map(drop), "no signal"),
        ] {
            let error = refused.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
                "{error}"
            );
        }
        data[0].quiet().wait().unwrap();
        assert_eq!(data[1].to_vec().unwrap(), [0; 8]);
    });
}

#[test]
fn a_buffer_too_large_for_any_machine_fails_on_every_rank() {
    let groups = collectix::local(2).unwrap();
    for work in Vec::from_iter(groups.iter().map(|group| group.symmetric::<u64>("vast", 1 << 58))) {
        assert!(work.wait().unwrap_err().to_string().contains("rank 0, rank 1 had no memory"));
    }
    finish(groups.iter().map(Group::barrier));
}

#[test]
fn freeing_is_safe_under_a_peer_s_accesses_which_then_name_the_rank() {
    with_every_link(2, |groups| {
        let (mut copies, flags) = (allocate::<u64>(&groups, 1 << 18), allocate::<u64>(&groups, 1));
        let under_way = Vec::from_iter((0..8).map(|_| copies[0].put(vec![1; 1 << 18], 1, 0)));
        drop(copies.remove(1));
        under_way.into_iter().for_each(|put| drop(put.wait()));
        let put = copies[0]
            .blocking()
            .put_signal(&[1], 1, 0, flags[0].set(0, 1))
            .and_then(|()| copies[0].quiet().wait());
        let (get, add) =
            (copies[0].blocking().get(&mut [0], 1, 0), copies[0].fetch_add(1, 1, 0).wait().map(drop));
        for error in [put, get, add].map(Result::unwrap_err) {
            assert!(
                error.to_string().contains("rank 1 has freed its copy") && error.ranks() == [1],
                "{error}"
            );
        }
        assert_eq!(flags[1].to_vec().unwrap(), [0]);
        finish(groups.iter().map(Group::barrier));
    });
}

#[test]
fn a_subgroup_is_a_team_with_its_own_ranks() {
    on_every_link(4, |world| {
        let team = world.split(world.rank() % 2, 0).wait().unwrap();
        let (inbox, other) = (team.symmetric::<u64>("inbox", 2).wait().unwrap(), 1 - team.rank());
        inbox.blocking().put_signal(&[world.rank() as u64], other, 0, inbox.set(1, 1)).unwrap();
        inbox.blocking().wait_until(1, Equal(1)).unwrap();
        assert_eq!(inbox.to_vec().unwrap(), [world.rank() as u64 ^ 2, 1]);
        world.barrier().wait().unwrap();
    });
}

#[test]
fn collectives_give_what_the_plain_ones_do() {
    on_every_link(3, |group| {
        for len in [0, 3, 30_003] {
            let own = Vec::from_iter(
                (0..len).map(|index| bf16::from_f32((index % 50 * 3 + group.rank() * 301) as f32)),
            );
            let buffer = group.symmetric::<bf16>("buffer", len).wait().unwrap();
            let after = |call: &dyn Fn() -> collectix::Work<()>| {
                buffer.blocking().put(&own, group.rank(), 0).unwrap();
                call().wait().unwrap();
                buffer.to_vec().unwrap()
            };
            for op in [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max, ReduceOp::PreMulSum(0.5)] {
                assert!(
                    after(&|| buffer.all_reduce(op)) == group.all_reduce(own.clone(), op).wait().unwrap(),
                    "{op:?}"
                );
            }
            assert!(after(&|| buffer.broadcast(2)) == group.broadcast(own.clone(), 2).wait().unwrap());
            let part = own[group.rank() * len / 3..][..len / 3].to_vec();
            assert!(after(&|| buffer.all_gather()) == group.all_gather(part).wait().unwrap());
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_buffer_that_cannot_be_mapped_like_the_earlier_ones_is_refused() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};

    in_processes(2, SHM, |group| {
        let (allocate, usual) = (|| group.symmetric::<u8>("test", 1).wait(), getrlimit(Nofile));
        let _first = allocate().unwrap();
        if group.rank() == 1 {
            setrlimit(Nofile, Rlimit { current: Some(0), ..usual }).unwrap();
        }
        let error = allocate().unwrap_err();
        setrlimit(Nofile, usual).unwrap();
        assert!(error.to_string().contains("out of file descriptors"), "{error}");
        allocate().unwrap();
    });
}

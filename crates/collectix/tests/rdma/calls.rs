//! Every kind of call gives the right result over RDMA.

use collectix::{DType, Group, ReduceOp};
use collectix_core::algorithm::Collective;
use futures::executor::block_on;

use crate::litmus;
use crate::reference::{Case, Form, algorithms, message};
use crate::rig::{insisting, links, on_two_hosts, placed_bytes};

/// Elements of four bytes. More than a ring holds, and not a whole number of pages.
const LONG: usize = 300_001;

fn case(collective: Collective, group: &Group, len: usize, form: Form) -> Case {
    let (dtype, op, lengths) = (DType::I32, ReduceOp::Sum, vec![len / group.size(); group.size()]);
    Case { collective, algorithm: None, dtype, op, root: 1, lengths, uneven: false, form, seed: len as u64 }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn every_collective_is_right_by_every_algorithm() {
    insisting(3).run(|group| {
        for &collective in Collective::ALL {
            for &algorithm in algorithms(collective) {
                let short = case(collective, group, 90, Form::Allocating);
                Case { algorithm: Some(algorithm), ..short }.check(group).unwrap();
            }
            case(collective, group, LONG, Form::Blocking).check(group).unwrap();
        }
        assert_eq!(links(group), "rdma");
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn messages_and_queued_calls_are_right_for_a_rank_that_never_spins() {
    insisting(2).run_joining(|builder| {
        crate::rig::set("COLLECTIX_SPIN", "0");
        let group = builder.init().wait().unwrap();
        let (me, peer) = (group.rank(), 1 - group.rank());
        let sums = Vec::from_iter((0..600).map(|call| group.all_reduce([call + me], ReduceOp::Sum)));
        for (tag, len) in (0..).zip([0, 1, 4097, 65_536, LONG]) {
            let sent = group.send(message(me, len), peer, tag);
            assert!(group.recv(vec![0; len], peer, tag).wait().unwrap() == message(peer, len));
            sent.wait().unwrap();
        }
        for (call, sum) in sums.into_iter().enumerate() {
            assert_eq!(sum.wait().unwrap(), [2 * call + 1]);
        }
        assert_eq!(links(&group), "rdma");
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn symmetric_memory_keeps_its_ordering_model() {
    insisting(3).run(|group| {
        block_on(litmus::all(group, 5)).unwrap();
        let (memory, next) = (group.symmetric::<u32>("long", LONG).wait().unwrap(), (group.rank() + 1) % 3);
        memory.put(message(group.rank(), LONG), next, 0).wait().unwrap();
        assert!(memory.get(vec![0; LONG], next, 0).wait().unwrap() == message(group.rank(), LONG));
        group.barrier().wait().unwrap();
        assert_eq!(links(group), "rdma");
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn long_payloads_are_written_straight_into_allocated_buffers() {
    on_two_hosts(|group| {
        let (me, mut buffer) = (group.rank(), group.alloc::<u32>(LONG).unwrap());
        let memory = group.symmetric::<u32>("source", LONG).wait().unwrap();
        let broadcast = |buffer: &mut [u32]| group.blocking().broadcast(buffer, 1).unwrap();
        let receive = |buffer: &mut [u32]| match me {
            1 => [0, 2].into_iter().for_each(|to| group.blocking().send(buffer, to, 0).unwrap()),
            _ => group.blocking().recv(buffer, 1, 0).unwrap(),
        };
        let get = |buffer: &mut [u32]| {
            if me == 1 {
                memory.blocking().put(buffer, 1, 0).unwrap();
            }
            group.barrier().wait().unwrap();
            memory.blocking().get(buffer, 1, 0).unwrap();
        };
        for call in [&broadcast as &dyn Fn(&mut [u32]), &receive, &get] {
            // A buffer is registered in the background, and a sender gives up on a receiver that is slow to answer.
            let has_placed = |round: usize| {
                let before = placed_bytes();
                buffer.copy_from_slice(&message(if me == 1 { round } else { 99 }, LONG));
                call(&mut buffer);
                assert!(buffer[..] == message(round, LONG));
                group.all_reduce([placed_bytes() - before], ReduceOp::Sum).wait().unwrap() != [0]
            };
            assert!((0..20).any(has_placed));
        }
        assert_eq!(links(group), if me == 1 { "rdma" } else { "rdma+shm" });
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_rank_that_is_alone_on_its_host_has_payloads_written_straight_too() {
    insisting(2).run_joining(|builder| {
        let before = placed_bytes();
        let group = builder.init().wait().unwrap();
        let (part, mut whole) = (message(group.rank(), LONG), group.alloc::<u32>(2 * LONG).unwrap());
        let has_placed = |_| {
            whole.copy_from_slice(&vec![0; 2 * LONG]);
            group.blocking().all_gather(&part, &mut whole).unwrap();
            assert!(whole[..] == [message(0, LONG), message(1, LONG)].concat());
            group.all_reduce([placed_bytes() - before], ReduceOp::Min).wait().unwrap() != [0]
        };
        assert!((0..20).any(has_placed));
    });
}

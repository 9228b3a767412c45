//! The promises on failure hold over RDMA.

use std::time::Duration;

use collectix::{ErrorKind, ReduceOp};

use crate::check::{SMALL, assert_blames, assert_healthy, assert_prompt, sum, sum_until_failure};
use crate::reference::message;
use crate::rig::{Island, insisting, links, on_two_hosts, placed_bytes, set};
use crate::stage::{board, fate};

/// More `u64`s than a ring holds.
const LARGE: usize = 300_000;
const UNTOUCHED: u32 = 0xABAB_ABAB;

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_killed_rank_is_named_and_the_rest_go_on_over_rdma() {
    for count in [SMALL, LARGE] {
        insisting(3).run(|group| {
            sum(group, SMALL, 0).unwrap();
            if group.rank() == 1 {
                fate::after(Duration::from_millis(40), fate::die);
            }
            let error = sum_until_failure(group, count);
            assert_prompt("naming a killed rank");
            assert_blames(&error, ErrorKind::PeerLost, 1, "");
            let survivors = group.shrink().wait().unwrap();
            assert_healthy(&survivors, &[0, 2]);
            let peers = survivors.flight_record().peers;
            let other = peers.iter().find(|peer| peer.rank == 2 - board::me()).unwrap();
            assert_eq!(other.link.as_deref(), Some("rdma"));
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE and root: scripts/test-rdma"]
fn a_queue_pair_that_breaks_in_mid_call_loses_nothing() {
    let island = Island::new(0);
    insisting(3).run_joining(|builder| {
        set("COLLECTIX_RDMA_DEVICE", &island.0);
        let group = builder.init().wait().unwrap();
        assert_healthy(&group, &[0, 1, 2]);
        assert_eq!(links(&group), "rdma");
        board::meet("healthy");
        std::thread::scope(|scope| {
            if group.rank() == 0 {
                scope.spawn(|| island.remove_address());
            }
            for salt in 0.. {
                sum(&group, LARGE, salt).unwrap();
                if group.all_reduce([u8::from(links(&group) == "tcp")], ReduceOp::Min).wait().unwrap() == [1]
                {
                    break;
                }
            }
        });
        assert_healthy(&group, &[0, 1, 2]);
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_failed_call_s_buffer_is_not_written_afterwards() {
    const LEN: usize = 1 << 20;
    on_two_hosts(|world| {
        let (me, mut buffer) = (world.rank(), world.alloc::<u32>(LEN).unwrap());
        for is_broadcast in [true, false, true, false] {
            let group = world.split(usize::from(me == 2), 0).wait().unwrap();
            let mut call = || match (is_broadcast, me) {
                (true, _) => group.blocking().broadcast(&mut buffer, 1),
                (false, 1) => group.blocking().send(&buffer, 0, 0),
                (false, _) => group.blocking().recv(&mut buffer, 1, 0),
            };
            std::thread::scope(|scope| {
                // Once payloads are being placed, the receiver spends most of its time with a grant outstanding.
                if me == 0 {
                    scope.spawn(|| {
                        let before = placed_bytes();
                        board::until(|| placed_bytes() > before);
                        group.abort();
                    });
                }
                if me != 2 {
                    let error = std::iter::repeat_with(&mut call).find_map(Result::err).unwrap();
                    assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
                }
            });
            let untouched = [if me == 0 { UNTOUCHED } else { 1 }].repeat(LEN);
            buffer.copy_from_slice(&untouched);
            // The frames of this call come behind every write of the failed one.
            assert_healthy(world, &[0, 1, 2]);
            assert!(buffer[..] == untouched);
        }
        assert!(!links(world).contains("tcp"));
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_rank_may_exit_before_its_peer_has_read_its_frames() {
    const LEN: usize = 100_000;
    insisting(2).run_and_exit(|group| {
        if group.rank() == 0 {
            group.broadcast(message(5, LEN), 0).wait().unwrap();
            board::post("root", &std::process::id().to_string());
        } else {
            let status = format!("/proc/{}/status", board::read("root"));
            board::until(|| {
                std::fs::read_to_string(&status).map_or(true, |status| status.contains("zombie"))
            });
            assert!(group.broadcast(vec![0; LEN], 0).wait().unwrap() == message(5, LEN));
        }
    });
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn a_forked_child_harms_nothing_and_does_not_hide_a_death() {
    insisting(2).run_and_exit(|group| {
        assert_healthy(&group, &[0, 1]);
        let mut held = Some((group.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum), group));
        assert!(fate::in_child(|| {
            let (pending, group) = held.take().unwrap();
            assert_eq!(group.barrier().wait().unwrap_err().kind(), ErrorKind::Forked);
            drop((pending, group));
        }));
        fate::fork_idler();
        let (pending, group) = held.unwrap();
        assert!(pending.wait().unwrap() == vec![2; LARGE]);
        assert_healthy(&group, &[0, 1]);
        assert_eq!(links(&group), "rdma");

        board::meet("forked");
        if group.rank() == 1 {
            fate::die();
        }
        assert_blames(&sum_until_failure(&group, SMALL), ErrorKind::PeerLost, 1, "");
        assert_prompt("naming a killed rank that has a child");
    });
}

//! Hosts whose cables fail. `scripts/test-netns` runs these.

use std::thread;
use std::time::{Duration, Instant};

use collectix::{Algorithm, ErrorKind, ReduceOp};
use collectix_core::dump::PeerRecord;

use crate::check::{
    DEADLINE, LARGE, Reconnections, SILENT, SMALL, assert_blames, assert_healthy, assert_within_a_second,
    sum, sum_until_failure,
};
use crate::stage::network::Rule;
use crate::stage::{Job, Link, board, network};

#[test]
#[ignore = "needs root"]
fn an_unplugged_rank_is_named_as_silent() {
    // The longer deadline outlasts the kernel's search for the host, which ends in an error of its own.
    for (count, deadline) in [(SMALL, DEADLINE), (LARGE, DEADLINE), (SMALL, 5 * DEADLINE)] {
        Job::new(8, Link::Hosts(&[0, 1, 2, 3, 4, 5, 6, 7])).run(|group| {
            sum(group, count, 0).unwrap();
            board::meet("warm");
            if group.rank() == 5 {
                network::unplug(5);
            }
            board::meet("unplugged");
            let started = Instant::now();
            let error = sum(&group.with_timeout(deadline), count, 1).unwrap_err();
            if group.rank() != 5 {
                assert_blames(&error, ErrorKind::Timeout, 5, SILENT);
                assert_within_a_second(
                    "naming an unplugged rank, after the deadline",
                    started.elapsed().saturating_sub(deadline),
                );
                assert_healthy(&group.shrink().wait().unwrap(), &[0, 1, 2, 3, 4, 6, 7]);
            }
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_taken_away_is_let_go_once_the_job_has_gone_on_without_it() {
    Job::new(3, Link::Hosts(&[0, 1, 2])).timeout(Duration::from_secs(4)).run_and_exit(|group| {
        group.with_algorithm(Algorithm::Direct).all_gather([0_u8]).wait().unwrap();
        board::meet("warm");
        if group.rank() == 2 {
            network::unplug(2);
        }
        board::meet("unplugged");
        if group.rank() < 2 {
            group.with_algorithm(Algorithm::Direct).all_gather([0_u8]).wait().unwrap_err();
            let shrunk = group.shrink().wait().unwrap();
            drop(group);
            let is_let_go =
                |peer: &PeerRecord| peer.rank == 2 && peer.link.is_none() && peer.departure.is_some();
            while !shrunk.flight_record().peers.iter().any(is_let_go) {
                thread::sleep(Duration::from_millis(100));
            }
            assert_healthy(&shrunk, &[0, 1]);
        }
        board::meet("finished");
    });
}

#[test]
#[ignore = "needs root"]
fn a_job_of_one_rank_that_expects_newcomers_is_joined_from_other_hosts() {
    Job::new(3, Link::Hosts(&[0, 1, 2])).run_joining(|builder| {
        let builder = builder.token("sesame").ports(29600..=29600);
        let founder =
            (board::me() == 0).then(|| builder.clone().rank(0, 1).expect_newcomers(true).init().wait());
        board::meet("started the job");
        let group = founder.map_or_else(|| builder.join_running(), |founder| founder.unwrap().grow_to(3..));
        assert_healthy(&group.wait().unwrap(), &[0, 1, 2]);
        board::meet("finished");
    });
}

const FOUR_HOSTS: Link = Link::Hosts(&[0, 1, 2, 3]);

#[test]
#[ignore = "needs root"]
fn a_reset_of_all_connections_of_one_host_is_seen_by_no_call() {
    Reconnections::record();
    Job::new(4, FOUR_HOSTS).run(|group| {
        for step in 0..40 {
            let reset =
                (group.rank() == 3 && step % 10 == 5).then(|| thread::spawn(|| network::reset(3, None)));
            assert!(group.agree(sum(group, LARGE / 8, step).is_ok()).wait().unwrap());
            reset.into_iter().for_each(|reset| reset.join().unwrap());
        }
        assert!(group.rank() != 3 || Reconnections::count() >= 4);
    });
}

#[test]
#[ignore = "needs root"]
fn a_first_all_to_all_outlasts_a_port_that_is_down_for_five_seconds() {
    Job::new(8, Link::Hosts(&[0, 1, 2, 3, 4, 5, 6, 7])).run(|group| {
        if group.rank() == 5 {
            network::unplug(5);
        }
        board::meet("unplugged");
        let work = group.all_to_all(vec![group.rank() as u8; 8 << 16]);
        if group.rank() == 5 {
            thread::sleep(Duration::from_secs(5));
            network::plug(5);
        }
        assert!(work.wait().unwrap() == Vec::from_iter((0..8 << 16).map(|index| (index >> 16) as u8)));
    });
}

#[test]
#[ignore = "needs root"]
fn each_connection_is_replaced_when_it_goes_silent() {
    Reconnections::record();
    for (silent_flow, count) in [(0, SMALL), (1, SMALL), (0, LARGE), (1, LARGE)] {
        Job::new(2, Link::Hosts(&[0, 1])).timeout(8 * DEADLINE).run(|group| {
            sum(group, count, 0).unwrap();
            if group.rank() == 1 {
                let mut flows = 0..;
                network::forget_flows(1, Some(0), || flows.next() == Some(silent_flow));
            }
            board::meet("silenced");
            // The sum needs the data connection, and the agreement the control connection.
            assert!(group.agree(sum(group, count, 1).is_ok()).wait().unwrap());
            board::until(|| Reconnections::count() > 0);
        });
    }
}

/// The last of these flips hits the payload of a small frame, and the others its headers.
#[test]
#[ignore = "needs root"]
fn a_flipped_bit_is_repaired() {
    Reconnections::record();
    Job::new(2, Link::Hosts(&[0, 1])).run(|group| {
        for byte in [3, 17, 40, 60, 90] {
            let _rule = (group.rank() == 1).then(|| Rule::flip_bits(1, None, 8 * byte, 8));
            let before = Reconnections::count();
            while group.agree(Reconnections::count() == before).wait().unwrap() {
                (0..10).for_each(|salt| sum(group, SMALL, salt).unwrap());
            }
        }
    });
}

#[test]
#[ignore = "needs root"]
fn with_checksums_switched_off_a_flipped_bit_reaches_the_result() {
    Job::new(2, Link::Hosts(&[0, 1])).setting("COLLECTIX_CHECKSUM", "0").run(|group| {
        let _rule = (group.rank() == 1).then(|| Rule::flip_bits(1, None, 8 * 190, 1));
        board::meet("flipping");
        let received = group.broadcast(vec![0_u8; 1000], 0).wait().unwrap();
        assert_eq!(received.iter().filter(|&&byte| byte != 0).count(), group.rank());
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_drops_all_incoming_tcp_is_named_by_every_rank() {
    for deaf in [0, 1, 3] {
        Job::new(4, FOUR_HOSTS).timeout(2 * DEADLINE).run(|group| {
            sum(group, SMALL, 0).unwrap();
            board::meet("warm");
            let _rule = (group.rank() == deaf).then(|| Rule::drop_incoming(deaf, None));
            board::meet("deaf");
            assert_blames(&sum_until_failure(group, SMALL), ErrorKind::Timeout, deaf, SILENT);
            board::meet("named");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn under_a_majority_quorum_a_firewall_that_rejects_cannot_split_the_job() {
    Job::new(4, FOUR_HOSTS).setting("COLLECTIX_QUORUM", "majority").timeout(2 * DEADLINE).run(|group| {
        let _rule = Rule::reject_incoming(group.rank(), (group.rank() != 3).then_some(3));
        board::meet("rejecting");
        sum_until_failure(group, SMALL);
        match group.shrink().wait() {
            Ok(shrunk) => assert_healthy(&shrunk, &[0, 1, 2]),
            Err(error) => assert_eq!((group.rank(), error.kind()), (3, ErrorKind::Excluded), "{error}"),
        }
        board::meet("decided");
    });
}

fn partition(winners: &[usize]) {
    Job::new(4, Link::Hosts(&[0, 1, 2, 3])).run(|group| {
        let wins = winners.contains(&group.rank());
        network::ignore(group.rank(), (0..4).filter(|rank| winners.contains(rank) != wins));
        board::meet("cut");
        let group = group.with_timeout(DEADLINE);
        let error = sum(&group, SMALL, 0).unwrap_err();
        // A rank that is alone on its side hears nobody, and so names itself.
        let is_alone = !wins && winners.len() == 3;
        assert!(error.ranks().iter().all(|rank| winners.contains(rank) == (!wins && !is_alone)), "{error}");
        match group.shrink().wait() {
            Ok(shrunk) => assert_healthy(&shrunk, if wins { winners } else { &[] }),
            Err(error) => assert!(!wins && error.kind() == ErrorKind::Excluded, "{error}"),
        }
    });
}

#[test]
#[ignore = "needs root"]
fn three_go_on_and_one_does_not() {
    partition(&[0, 1, 3]);
}

#[test]
#[ignore = "needs root"]
fn three_go_on_and_rank_0_does_not() {
    partition(&[1, 2, 3]);
}

#[test]
#[ignore = "needs root"]
fn of_two_halves_the_one_with_rank_0_goes_on() {
    partition(&[0, 1]);
    partition(&[0, 3]);
}

#[test]
#[ignore = "needs root"]
fn two_hosts_of_two_ranks_work_in_two_levels() {
    for hosts in [&[0, 0, 1, 1], &[0, 1, 0, 1]] {
        Job::new(4, Link::Hosts(hosts)).timeout(Duration::from_secs(20)).run(|group| {
            let group = group.with_algorithm(Algorithm::TwoLevel);
            for count in [0, 1, 1001, LARGE + 1] {
                let ramp = |factor: usize| Vec::from_iter((0..count).map(|index| index * factor));
                let own = ramp(group.rank() + 1);
                assert!(group.all_reduce(own.clone(), ReduceOp::Sum).wait().unwrap() == ramp(10));
                assert!(group.broadcast(own, 3).wait().unwrap() == ramp(4));
                group.barrier().wait().unwrap();
            }
        });
    }
}

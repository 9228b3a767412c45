//! Hosts whose cables fail. `scripts/test-netns` runs these.

use std::time::{Duration, Instant};

use collectix::{Algorithm, ErrorKind, ReduceOp};

use crate::check::{
    DEADLINE, LARGE, SILENT, SMALL, assert_blames, assert_healthy, assert_within_a_second, sum,
};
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

fn partition(winners: &[usize]) {
    Job::new(4, Link::Hosts(&[0, 1, 2, 3])).run(|group| {
        let wins = winners.contains(&group.rank());
        network::ignore(group.rank(), (0..4).filter(|rank| winners.contains(rank) != wins));
        board::meet("cut");
        let group = group.with_timeout(DEADLINE);
        let error = sum(&group, SMALL, 0).unwrap_err();
        assert!(error.ranks().iter().all(|rank| winners.contains(rank) != wins), "its own side: {error}");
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

//! A rank that leaves disturbs only the groups that still need it.

use std::time::{Duration, Instant};
use std::{process, thread};

use collectix::{Compare, ErrorKind, Group, ReduceOp};

use crate::check::{LARGE, SMALL, assert_blames, assert_healthy, assert_prompt, assert_within_a_second, sum};
use crate::stage::{self, board};

/// Longer than news of a departure is ever held back.
const SETTLE: Duration = Duration::from_millis(350);

#[test]
fn ranks_that_finish_disturb_no_group_without_them() {
    stage::run_and_exit(6, |group| {
        sum(&group, SMALL, 0).unwrap();
        match group.rank() {
            0 => return,
            // No destructor runs, so it says no farewell.
            2 => process::exit(0),
            _ => {}
        }
        let rest = group.new_group(&[1, 3, 4, 5]).wait().unwrap();
        // The others wait meanwhile, with the departures on their minds.
        if group.rank() == 4 {
            thread::sleep(SETTLE);
        }
        assert_healthy(&rest, &[1, 3, 4, 5]);
    });
}

#[test]
fn a_root_may_exit_before_the_others_have_received() {
    stage::run_and_exit(4, |group| {
        if group.rank() != 0 {
            board::read("sent");
            thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(group.broadcast([group.rank() + 9], 0).wait().unwrap(), [9]);
        board::mark("sent");
        process::exit(0);
    });
}

#[test]
fn a_call_that_needs_a_rank_that_left_names_it() {
    stage::run_and_exit(4, |group| {
        board::meet("joined");
        if group.rank() == 0 {
            return board::mark("fault");
        }
        assert_blames(&sum(&group, SMALL, 0).unwrap_err(), ErrorKind::PeerLost, 0, "");
        assert_prompt("naming a rank that left");
    });
}

#[test]
fn a_rank_that_drops_pending_waits_and_its_group_has_left() {
    for drops_group_first in [false, true] {
        stage::run_and_exit(3, |group| {
            let signals = group.symmetric::<u64>("signals", 1).wait().unwrap();
            board::meet("joined");
            if group.rank() != 1 {
                return assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::PeerLost, 1, "left");
            }
            let waits = (
                group.recv([0_u8], 0, 0),
                group.recv_any([0_u8], 1),
                signals.wait_until(0, Compare::Equal(1)),
            );
            if drops_group_first {
                drop((signals, group, waits));
            } else {
                drop((waits, signals, group));
            }
            process::exit(0);
        });
    }
}

/// Rank 1 has begun a collective, and rank 3 has not, when `close` is called. Its process lives on.
fn close_in_mid_collective(close: fn(Group), check: fn(collectix::Error)) {
    stage::run_and_exit(4, |group| {
        let call = || group.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum);
        let early = (group.rank() != 3).then(call);
        board::meet("called");
        if group.rank() == 1 {
            drop(early);
            board::mark("fault");
            let started = Instant::now();
            close(group);
            assert_within_a_second("closing in mid-collective", started.elapsed());
            board::mark("closed");
        } else {
            board::read("closed");
            let result = early.unwrap_or_else(call).wait().map(|total| assert!(total == vec![4; LARGE]));
            check(result.and_then(|()| group.barrier().wait()).unwrap_err());
            assert_prompt("naming a rank that closed");
        }
        board::meet("finished");
    });
}

#[test]
fn aborting_in_mid_collective_returns_and_fails_the_peers() {
    close_in_mid_collective(
        |group| group.abort(),
        |error| {
            assert_blames(&error, ErrorKind::Aborted, 1, "aborted");
            assert!(error.to_string().starts_with("all_reduce"), "{error}");
        },
    );
}

#[test]
fn dropping_in_mid_collective_returns_finishes_it_and_fails_the_next() {
    close_in_mid_collective(drop, |error| {
        assert_blames(&error, ErrorKind::PeerLost, 1, "");
        assert!(error.to_string().starts_with("barrier"), "{error}");
    });
}

#[test]
fn a_subgroup_dropped_by_one_member_fails_the_others_and_spares_the_world() {
    stage::run(4, |group| {
        let subgroup = group.new_group(&[0, 1, 2, 3]).wait().unwrap();
        if group.rank() == 2 {
            board::mark("fault");
            drop(subgroup);
        } else {
            assert_blames(&subgroup.barrier().wait().unwrap_err(), ErrorKind::PeerLost, 2, "left");
            assert_prompt("naming a rank that closed");
        }
        assert_healthy(group, &[0, 1, 2, 3]);
    });
}

#[test]
fn exiting_with_work_in_flight_is_clean_200_times() {
    for round in 0..100 {
        stage::run_and_exit(2, |group| {
            let _works = [SMALL, LARGE / 4, LARGE / 4]
                .map(|count| group.all_reduce(vec![1_u64; count], ReduceOp::Sum));
            thread::sleep(Duration::from_micros(round * 20));
            // With no destructor at all, or with all of them.
            if round % 2 == 0 {
                process::exit(0);
            }
        });
    }
}

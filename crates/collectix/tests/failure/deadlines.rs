//! At the deadline the error names the rank that holds things up, and before it nothing fails.

use std::thread;
use std::time::{Duration, Instant};

use collectix::{Algorithm, ErrorKind, Group, ReduceOp, Result};

use crate::check::{
    ABSENT, DEADLINE, LARGE, SILENT, SMALL, assert_blames, assert_healthy, assert_within_a_second, sum,
    sum_until_failure,
};
use crate::stage::{self, board, fate};

#[track_caller]
fn assert_times_out(deadline: Duration, culprit: usize, state: &str, call: impl FnOnce() -> Result<()>) {
    let started = Instant::now();
    let error = call().unwrap_err();
    let time = started.elapsed();
    assert_blames(&error, ErrorKind::Timeout, culprit, state);
    // The first rank's deadline ends every rank's call.
    assert!(board::since("began") >= deadline, "it failed early: {error}");
    assert_within_a_second("naming a holdup, after the deadline", time.saturating_sub(deadline));
}

fn begin(group: &Group) {
    if group.rank() == 0 {
        board::mark("began");
    }
    board::read("began");
}

/// In a ring only rank 6 waits for rank 5 itself.
fn ring_sum(group: &Group) -> Result<()> {
    sum(&group.with_algorithm(Algorithm::Ring).with_timeout(DEADLINE), 1000, 0)
}

#[test]
fn a_stopped_rank_is_named_as_silent_all_round_a_ring() {
    stage::run(8, |group| {
        begin(group);
        if group.rank() == 5 {
            fate::stop();
        }
        assert_times_out(DEADLINE, 5, SILENT, || ring_sum(group));
    });
}

#[test]
fn a_rank_that_never_calls_is_named_as_alive_all_round_a_ring() {
    stage::run(8, |group| {
        begin(group);
        if group.rank() != 5 {
            assert_times_out(DEADLINE, 5, ABSENT, || ring_sum(group));
        }
        board::meet("failed");
        assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::Timeout, 5, ABSENT);
    });
}

#[test]
fn a_rank_stopped_in_a_large_call_is_named_as_silent() {
    stage::run(4, |group| {
        if group.rank() == 0 {
            fate::after(Duration::from_millis(60), fate::stop);
        }
        let error = sum_until_failure(&group.with_timeout(DEADLINE), LARGE);
        assert_blames(&error, ErrorKind::Timeout, 0, SILENT);
    });
}

#[test]
fn the_timeout_of_the_group_is_the_default() {
    let deadline = 2 * DEADLINE;
    stage::jobs(3)[0].timeout(deadline).run(|group| {
        begin(group);
        if group.rank() != 1 {
            assert_times_out(deadline, 1, ABSENT, || group.barrier().wait());
        }
    });
}

#[test]
fn the_timeout_of_one_call_on_one_rank_ends_it_for_all() {
    stage::run(4, |group| {
        begin(group);
        match group.rank() {
            0 => assert_times_out(DEADLINE, 3, ABSENT, || sum(&group.with_timeout(DEADLINE), SMALL, 0)),
            3 => {}
            _ => assert_times_out(DEADLINE, 3, ABSENT, || sum(group, SMALL, 0)),
        }
    });
}

#[test]
fn recv_tells_a_stopped_sender_from_an_absent_one() {
    stage::run(4, |group| {
        begin(group);
        let (rank, listed) = (group.rank(), [group.rank() % 2, group.rank() % 2 + 2]);
        let pair = group.new_group(&listed).wait().unwrap().with_timeout(DEADLINE);
        let recv = || pair.recv([0_u8], 1, 0).wait().map(drop);
        match rank {
            0 => assert_times_out(DEADLINE, 2, SILENT, recv),
            1 => assert_times_out(DEADLINE, 3, ABSENT, recv),
            2 => fate::stop(),
            _ => {}
        }
        board::meet("failed");
    });
}

#[test]
fn a_slow_rank_and_a_briefly_paused_one_fail_nothing() {
    // Long enough for several probes to go unanswered.
    let delay = Duration::from_millis(600);
    stage::run(4, |group| {
        let work = group.with_timeout(5 * DEADLINE);
        match group.rank() {
            1 => {
                thread::sleep(delay);
                fate::resume(2);
            }
            2 => {
                let pending = work.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum);
                fate::pause();
                assert!(pending.wait().unwrap() == vec![4; LARGE]);
            }
            _ => {}
        }
        if group.rank() != 2 {
            assert!(work.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum).wait().unwrap() == vec![4; LARGE]);
        }
        assert_healthy(group, &[0, 1, 2, 3]);
    });
}

#[test]
fn ranks_that_wait_for_a_stopped_one_are_not_left_out_of_an_agreement() {
    stage::run(4, |group| {
        let result = match group.rank() {
            3 => fate::stop(),
            // Its deadline comes long after that of the vote, which the others open.
            1 => group.recv([0_u8], 3, 0).wait().map(drop),
            _ => Ok(()),
        };
        assert!(!group.with_timeout(DEADLINE).agree(result.is_ok()).wait().unwrap());
        assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::Timeout, 3, SILENT);
        assert_healthy(&group.shrink().wait().unwrap(), &[0, 1, 2]);
    });
}

#[test]
fn blame_passes_through_sends_and_receives() {
    stage::run(4, |group| {
        begin(group);
        // Each rank waits for the next, and the deadline of rank 0 comes first.
        let (deadline, group) = (2 * DEADLINE, group.with_timeout(3 * DEADLINE));
        assert_times_out(deadline, 3, SILENT, || match group.rank() {
            0 => group.with_timeout(deadline).recv([0_u8], 1, 0).wait().map(drop),
            1 => group.with_algorithm(Algorithm::Direct).broadcast([0_u8], 2).wait().map(drop),
            2 => group.recv([0_u8], 3, 0).wait().map(drop),
            _ => fate::stop(),
        });
    });
}

#[test]
fn a_short_timeout_finds_a_stopped_rank_beyond_patient_neighbours() {
    stage::run(4, |group| {
        begin(group);
        let timeout = if group.rank() == 3 { DEADLINE } else { stage::TIMEOUT };
        let ring = group.with_algorithm(Algorithm::Ring).with_timeout(timeout);
        if group.rank() == 1 {
            fate::stop();
        }
        assert_times_out(DEADLINE, 1, SILENT, || ring.broadcast([0_u8], 1).wait().map(drop));
    });
}

//! Every survivor names a killed rank within a second.

use std::thread;
use std::time::Duration;

use collectix::{Algorithm, Error, ErrorKind, Group};

use crate::check::{LARGE, SMALL, assert_blames, assert_healthy, assert_prompt, sum, sum_until_failure};
use crate::stage::{self, board, fate};

const SOON: Duration = Duration::from_millis(60);

#[track_caller]
fn assert_mourns(error: &Error, victim: usize) {
    assert_prompt("naming a killed rank");
    assert_blames(error, ErrorKind::PeerLost, victim, "");
}

fn kill_in_mid_call(group: &Group, victim: usize, count: usize) {
    if group.rank() == victim {
        fate::after(SOON, fate::die);
    }
    assert_mourns(&sum_until_failure(group, count), victim);
    assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::PeerLost, victim, "");
}

#[test]
fn rank_5_of_8_is_named_in_small_calls() {
    stage::run(8, |group| kill_in_mid_call(group, 5, SMALL));
}

#[test]
fn rank_5_of_8_is_named_in_large_calls() {
    stage::run(8, |group| kill_in_mid_call(group, 5, LARGE));
}

#[test]
fn rank_0_is_named() {
    for count in [SMALL, LARGE] {
        stage::run(4, |group| kill_in_mid_call(group, 0, count));
    }
}

#[test]
fn survivors_with_no_link_to_it_name_it() {
    // Joining links a rank only to those at a power of two from it and to its relatives in a tree.
    stage::run(12, |group| kill_in_mid_call(&group.with_algorithm(Algorithm::Ring), 9, 1000));
}

#[test]
fn survivors_that_exit_on_the_error_are_not_blamed() {
    stage::run_and_exit(8, |group| {
        board::meet("joined");
        kill_in_mid_call(&group.with_algorithm(Algorithm::Ring), 5, 1000);
        std::process::exit(0);
    });
}

#[test]
fn a_survivor_that_calls_after_the_rest_have_exited_names_it() {
    stage::run_and_exit(8, |group| {
        board::meet("joined");
        match group.rank() {
            5 => fate::die(),
            2 => {
                board::meet("failed");
                thread::sleep(SOON);
            }
            _ => {}
        }
        assert_blames(&sum(&group, SMALL, 0).unwrap_err(), ErrorKind::PeerLost, 5, "");
        board::mark(&format!("failed-{}", group.rank()));
    });
}

#[test]
#[cfg(unix)]
fn a_forked_child_that_lives_on_does_not_hide_the_death() {
    stage::run(4, |group| {
        assert_healthy(group, &[0, 1, 2, 3]);
        if group.rank() == 2 {
            fate::fork_idler();
        }
        kill_in_mid_call(group, 2, SMALL);
    });
}

#[test]
fn a_death_before_the_first_call_of_a_subgroup_is_named() {
    stage::run(8, |group| {
        let listed = [2, 5, 7];
        let subgroup = listed.contains(&group.rank()).then(|| group.new_group(&listed).wait().unwrap());
        match (group.rank(), subgroup) {
            (5, _) => fate::die(),
            (_, Some(subgroup)) => {
                board::read("fault");
                assert_mourns(&sum(&subgroup, SMALL, 0).unwrap_err(), 5);
            }
            (_, None) => {
                board::read("fault");
                let others = [0, 1, 3, 4, 6];
                assert_healthy(&group.new_group(&others).wait().unwrap(), &others);
            }
        }
    });
}

/// The others have no call pending, so `waiter` must find out by itself.
fn kill_while_one_waits(size: usize, waiter: usize, victim: usize, call: fn(&Group, usize) -> Error) {
    stage::run(size, |group| {
        if group.rank() == victim {
            fate::after(SOON, fate::die);
        } else if group.rank() == waiter {
            assert_mourns(&call(group, victim), victim);
        }
        board::read("fault");
    });
}

#[test]
fn recv_names_its_sender() {
    kill_while_one_waits(4, 1, 3, |group, victim| group.recv([0_u8], victim, 0).wait().unwrap_err());
}

#[test]
fn a_large_send_names_its_receiver() {
    kill_while_one_waits(4, 1, 3, |group, victim| {
        group.send(vec![0_u64; LARGE], victim, 0).wait().map(drop).unwrap_err()
    });
}

#[test]
fn recv_any_names_a_dead_member() {
    kill_while_one_waits(4, 1, 3, |group, _| group.recv_any([0_u8], 0).wait().unwrap_err());
}

#[test]
fn recv_any_names_a_dead_member_that_it_has_no_link_to() {
    kill_while_one_waits(8, 2, 7, |group, _| group.recv_any([0_u8], 0).wait().unwrap_err());
}

#[test]
fn a_death_is_named_while_the_ranks_between_are_busy_elsewhere() {
    kill_while_one_waits(8, 2, 7, |group, _| {
        sum(&group.with_algorithm(Algorithm::Ring), 1000, 0).unwrap_err()
    });
}

//! The survivors get one and the same new group.

use std::thread;
use std::time::{Duration, Instant};

use collectix::{ErrorKind, Group, ReduceOp};

use crate::check::{
    DEADLINE, LARGE, SILENT, SMALL, assert_blames, assert_healthy, assert_prompt, assert_within_a_second,
    members, sum,
};
use crate::stage::{self, board, fate};

/// Kills world ranks, sees a call fail, and shrinks.
fn outlive(group: &Group, victims: &[usize]) -> Group {
    if victims.contains(&board::me()) {
        fate::die();
    }
    let error = sum(group, SMALL, 0).unwrap_err();
    assert!(error.kind() == ErrorKind::PeerLost && victims.contains(&error.ranks()[0]), "{error}");
    let shrunk = group.shrink().wait().unwrap();
    assert_prompt("shrinking after a death");
    shrunk
}

#[test]
fn survivors_go_on_without_rank_0() {
    stage::run(8, |group| {
        let shrunk = outlive(group, &[0]);
        assert_eq!(shrunk.rank(), group.rank() - 1);
        assert_healthy(&shrunk, &[1, 2, 3, 4, 5, 6, 7]);
    });
}

#[test]
fn the_last_rank_standing_goes_on_alone() {
    stage::run(4, |group| assert_healthy(&outlive(group, &[0, 1, 3]), &[2]));
}

#[test]
fn a_shrunk_group_shrinks_again_and_again() {
    stage::run_and_exit(5, |mut group| {
        let mut left = members(&group);
        for victim in [3, 0, 1, 4] {
            board::meet(&format!("before-{victim}"));
            group = outlive(&group, &[victim]);
            left.retain(|&rank| rank != victim);
            assert_healthy(&group, &left);
        }
    });
}

#[test]
fn a_second_death_meanwhile_leaves_the_same_members_everywhere() {
    // Rank 1 leads once rank 0 is dead.
    for (second, delay_us) in [(1, 0), (1, 500), (1, 2000), (3, 0), (3, 1000)] {
        stage::run(5, |group| {
            if group.rank() == 0 {
                fate::die();
            }
            sum(group, SMALL, 0).unwrap_err();
            board::meet("failed");
            let work = group.shrink();
            if group.rank() == second {
                thread::sleep(Duration::from_micros(delay_us));
                fate::die();
            }
            let mut shrunk = work.wait().unwrap();
            board::assert_alike("members", &format!("{:?}", members(&shrunk)));
            if members(&shrunk).contains(&second) {
                shrunk = outlive(&shrunk, &[second]);
            }
            assert_healthy(&shrunk, &Vec::from_iter((1..5).filter(|&rank| rank != second)));
        });
    }
}

#[test]
fn the_rest_abort_and_shrink_when_one_of_four_stalls() {
    stage::run(4, |group| {
        if group.rank() == 2 {
            fate::stop();
        }
        let work = group.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum);
        let _ = work.wait_timeout(Duration::from_millis(100));
        let started = Instant::now();
        group.abort();
        assert_eq!(work.wait().map(drop).unwrap_err().kind(), ErrorKind::Aborted);
        assert_within_a_second("aborting with a stalled peer", started.elapsed());
        board::meet("aborted");
        assert_healthy(&group.with_timeout(DEADLINE).shrink().wait().unwrap(), &[0, 1, 3]);
    });
}

#[test]
fn a_rank_resumed_after_the_others_shrank_is_excluded() {
    stage::run(4, |group| {
        if group.rank() == 0 {
            fate::pause();
            assert_blames(&group.barrier().wait().unwrap_err(), ErrorKind::Timeout, 0, SILENT);
            assert_eq!(group.shrink().wait().unwrap_err().kind(), ErrorKind::Excluded);
            return board::mark("excluded");
        }
        board::read("paused-0");
        let error = sum(&group.with_timeout(DEADLINE), SMALL, 0).unwrap_err();
        assert_blames(&error, ErrorKind::Timeout, 0, SILENT);
        let started = Instant::now();
        let shrunk = group.shrink().wait().unwrap();
        assert_within_a_second("shrinking after a timeout", started.elapsed());
        fate::resume(0);
        board::read("excluded");
        assert_healthy(&shrunk, &[1, 2, 3]);
    });
}

#[test]
fn frames_of_the_old_group_are_dropped() {
    for count in [SMALL, LARGE] {
        stage::run(3, |group| {
            // These stay in the links, and differ from the new group's first calls only in their data.
            let stale = (group.rank() == 0)
                .then(|| [group.broadcast(vec![1_u64; count], 0), group.send(vec![1; count], 1, 0)]);
            stale.iter().for_each(|works| _ = works[1].wait_timeout(Duration::from_millis(30)));
            board::meet("sent");
            let shrunk = group.shrink().wait().unwrap();
            let own = vec![shrunk.rank() as u64 + 2; count];
            assert!(shrunk.broadcast(own.clone(), 0).wait().unwrap() == vec![2; count]);
            match shrunk.rank() {
                0 => drop(shrunk.send(own, 1, 0).wait().unwrap()),
                1 => assert!(shrunk.recv(own, 0, 0).wait().unwrap() == vec![2; count]),
                _ => {}
            }
            assert_healthy(&shrunk, &[0, 1, 2]);
        });
    }
}

#[test]
fn a_subgroup_shrinks_by_itself_and_a_shrunk_world_splits() {
    stage::run(6, |group| {
        let half = group.split(group.rank() % 2, 0).wait().unwrap();
        board::meet("split");
        match group.rank() % 2 {
            0 => assert_healthy(&half, &[0, 2, 4]),
            _ => assert_healthy(&outlive(&half, &[1]), &[3, 5]),
        }
        let world = group.shrink().wait().unwrap();
        let part = world.split(world.rank() / 3, 0).wait().unwrap();
        assert_healthy(&part, if world.rank() < 3 { &[0, 2, 3] } else { &[4, 5] });
    });
}

//! Ranks that disagree get an error with both calls, and none gets data made from the disagreement.

use std::time::Instant;

use collectix::ReduceOp::{self, Max, Sum};
use collectix::{Algorithm, ErrorKind, Group, Result, Transport};

use crate::cluster::{SHM, TIMEOUT, finish, in_processes, on_every_link, with_every_link};
use crate::reference::{BEYOND_WINDOW, assert_error};

/// A call, the line that makes it, and how an error must show it.
struct Call(fn(&Group) -> Result<()>, u32, &'static str);

/// Must be used on a single line.
macro_rules! call {
    ($shown:literal, $($call:tt)*) => { Call(|group| group.$($call)*.wait().map(drop), line!(), $shown) };
}

/// Rank 2 makes the `odd` call. A rank that only sends may succeed if `all_fail` is off, and then
/// learns of the mismatch in its next call.
fn assert_exposed(group: &Group, odd: &Call, usual: &Call, all_fail: bool) {
    let started = Instant::now();
    let result = if group.rank() == 2 { odd.0(group) } else { usual.0(group) };
    let error = result.and_then(|()| if all_fail { Ok(()) } else { group.barrier().wait() }).unwrap_err();
    assert!(started.elapsed() < TIMEOUT / 2, "it took the timeout to find: {error}");
    assert_error(&error, ErrorKind::Mismatch, &["the ranks disagree"]);
    assert!(error.ranks().len() == 2 && error.ranks().contains(&2), "{error}");
    for &rank in error.ranks() {
        let Call(_, line, shown) = if rank == 2 { odd } else { usual };
        let (start, end) = (format!("  rank {rank} called {shown}"), format!(" at {}:{line}", file!()));
        let is_shown = error.to_string().lines().any(|text| text.starts_with(&start) && text.ends_with(&end));
        assert!(is_shown, "no {start:?} … {end:?} in: {error}");
    }
    assert_error(&group.barrier().wait().unwrap_err(), ErrorKind::Mismatch, &[]);
}

fn all_fail(odd: Call, usual: Call) {
    on_every_link(4, |group| assert_exposed(&group, &odd, &usual, true));
}

fn all_learn(odd: Call, usual: Call) {
    on_every_link(4, |group| assert_exposed(&group, &odd, &usual, false));
}

#[test]
fn different_counts() {
    all_fail(
        call!("all_reduce(sum, 1000 × f32)", all_reduce(vec![0_f32; 1000], Sum)),
        call!("all_reduce(sum, 1001 × f32)", all_reduce(vec![0_f32; 1001], Sum)),
    );
}

#[test]
fn different_counts_across_processes() {
    let odd = call!("all_reduce(sum, 1000 × f32)", all_reduce(vec![0_f32; 1000], Sum));
    let usual = call!("all_reduce(sum, 1001 × f32)", all_reduce(vec![0_f32; 1001], Sum));
    for transport in [SHM, Transport::Tcp] {
        in_processes(4, transport, |group| assert_exposed(&group, &odd, &usual, true));
    }
}

#[test]
fn no_elements_on_one_rank() {
    all_fail(
        call!("all_reduce(sum, 0 × f32)", all_reduce(vec![0_f32; 0], Sum)),
        call!("all_reduce(sum, 1001 × f32)", all_reduce(vec![0_f32; 1001], Sum)),
    );
}

#[test]
fn counts_so_different_that_the_algorithms_differ() {
    all_fail(
        call!("all_reduce(sum, 1 × f32)", all_reduce(vec![0_f32; 1], Sum)),
        call!("all_reduce(sum, 1572865 × f32)", all_reduce(vec![0_f32; BEYOND_WINDOW], Sum)),
    );
}

#[test]
fn different_types_of_equal_size() {
    all_fail(
        call!("all_reduce(sum, 8 × i32)", all_reduce(vec![0_i32; 8], Sum)),
        call!("all_reduce(sum, 8 × f32)", all_reduce(vec![0_f32; 8], Sum)),
    );
}

#[test]
fn different_operators() {
    all_fail(
        call!("all_reduce(max, 8 × f32)", all_reduce(vec![0_f32; 8], Max)),
        call!("all_reduce(sum, 8 × f32)", all_reduce(vec![0_f32; 8], Sum)),
    );
    all_fail(
        call!("all_reduce(custom, 8 × u32)", all_reduce(vec![0_u32; 8], ReduceOp::custom("min", &u32::min))),
        call!("all_reduce(custom, 8 × u32)", all_reduce(vec![0_u32; 8], ReduceOp::custom("max", &u32::max))),
    );
}

#[test]
fn different_roots() {
    all_learn(
        call!("broadcast(8 × f32, root 1)", broadcast(vec![0_f32; 8], 1)),
        call!("broadcast(8 × f32, root 0)", broadcast(vec![0_f32; 8], 0)),
    );
}

#[test]
fn two_ranks_that_each_take_themselves_for_the_root() {
    all_learn(
        call!("broadcast(8 × f32, root 2)", broadcast(vec![0_f32; 8], 2)),
        call!("broadcast(8 × f32, root 0)", broadcast(vec![0_f32; 8], 0)),
    );
}

#[test]
fn a_barrier_against_a_broadcast() {
    all_learn(
        call!("barrier()", barrier()),
        call!("broadcast(8 × f32, root 0)", broadcast(vec![0_f32; 8], 0)),
    );
}

#[test]
fn different_forced_algorithms() {
    fn gather(group: &Group, algorithm: Algorithm) -> Result<()> {
        group.with_algorithm(algorithm).all_gather(vec![0_u32; 8]).wait().map(drop)
    }
    let line = line!() - 2;
    all_fail(
        Call(|group| gather(group, Algorithm::Ring), line, "all_gather(8 × u32) with the ring algorithm"),
        Call(|group| gather(group, Algorithm::Direct), line, "all_gather(8 × u32) with the direct algorithm"),
    );
}

#[test]
fn a_late_rank_hears_the_cause_although_those_who_found_it_have_left() {
    with_every_link(8, |worlds| {
        let mut groups = finish(worlds.iter().map(|world| world.new_group(&[0, 1, 2, 3, 4, 5, 6, 7])));
        drop(worlds);
        let early = [6, 7].map(|rank| groups[rank].all_reduce(vec![0_u32; rank], Sum));
        early.into_iter().for_each(|work| assert_error(&work.wait().unwrap_err(), ErrorKind::Mismatch, &[]));
        groups.truncate(6);
        for group in groups {
            let error = group.all_reduce(vec![0_u32; 6], Sum).wait().unwrap_err();
            assert_error(&error, ErrorKind::Mismatch, &["rank 7 called all_reduce(sum, 7 × u32)"]);
        }
    });
}

#[test]
fn different_layouts_of_the_same_total() {
    all_fail(
        call!("all_gather_uneven(8 × u32) with lengths", all_gather_uneven(vec![0_u32; 2], &[1, 3, 2, 2])),
        call!("all_gather_uneven(8 × u32) with lengths", all_gather_uneven(vec![0_u32; 2], &[2, 2, 2, 2])),
    );
    all_fail(
        call!("all_reduce_coalesced(sum, 3 × u32)", all_reduce_coalesced(vec![vec![0_u32], vec![0; 2]], Sum)),
        call!("all_reduce_coalesced(sum, 3 × u32)", all_reduce_coalesced(vec![vec![0_u32; 2], vec![0]], Sum)),
    );
}

#[test]
fn an_all_to_all_whose_pair_disagrees() {
    for expected in [0, 1, 3] {
        with_every_link(2, |groups| {
            let _sender = groups[0].all_to_all_uneven(vec![7_u32; 2], &[0, 2], &[0, 0]);
            let error =
                groups[1].all_to_all_uneven(vec![7_u32; 0], &[0, 0], &[expected, 0]).wait().unwrap_err();
            assert_error(&error, ErrorKind::Mismatch, &["(2 × u32)", &format!("({expected} × u32)")]);
        });
    }
}

#[test]
fn ranks_that_wait_for_each_other_and_send_nothing() {
    on_every_link(2, |group| {
        let error = group.broadcast(vec![0_u32; 8], 1 - group.rank()).wait().unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["root 0) at", "root 1) at"]);
    });
}

fn mismatched_mail(len: usize, check: impl Fn(collectix::Error)) {
    with_every_link(2, |groups| {
        let (send, recv) = (groups[0].send(vec![1_u32; len], 1, 5), groups[1].recv(vec![0_u32; 9], 0, 5));
        check(send.wait().unwrap_err());
        check(recv.wait().unwrap_err());
    });
}

#[test]
fn a_send_and_a_receive_of_different_lengths_both_fail() {
    for len in [0, 8, 10, 100_000] {
        let send = format!("rank 0 called send({len} × u32, tag 5)");
        let recv = format!("rank 1 called recv(9 × u32, tag 5) at {}", file!());
        mismatched_mail(len, |error| assert_error(&error, ErrorKind::Mismatch, &[&send, &recv]));
    }
}

#[test]
fn a_send_and_a_receive_of_different_types_both_fail() {
    with_every_link(2, |groups| {
        let (send, recv) = (groups[0].send(vec![1_f32; 9], 1, 5), groups[1].recv(vec![0_u32; 9], 0, 5));
        let mut error = recv.wait().unwrap_err();
        assert_eq!(error.take_buffer(), Some(vec![0_u32; 9]));
        for error in [error, send.wait().unwrap_err()] {
            assert_error(&error, ErrorKind::Mismatch, &["9 × f32", "9 × u32"]);
        }
    });
}

//! Processes that disagree all get an error within a second, with both calls and their source lines.

use collectix::ReduceOp::{Max, Sum};
use collectix::{Error, ErrorKind, Group, Result};

use crate::check::assert_prompt;
use crate::stage::{self, board};

/// A call, the line that makes it, and how an error must show it.
struct Call(fn(&Group) -> Result<()>, u32, &'static str);

/// Must be used on a single line.
macro_rules! call {
    ($shown:literal, $($call:tt)*) => { Call(|group| group.$($call)*.wait().map(drop), line!(), $shown) };
}

#[track_caller]
fn assert_shows(error: &Error, odd: &Call, usual: &Call) {
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(error.ranks().len() == 2 && error.ranks().contains(&2), "{error}");
    for &rank in error.ranks() {
        let Call(_, line, shown) = if rank == 2 { odd } else { usual };
        let (start, end) = (format!("  rank {rank} called {shown}"), format!(" at {}:{line}", file!()));
        let is_shown = error.to_string().lines().any(|text| text.starts_with(&start) && text.ends_with(&end));
        assert!(is_shown, "no {start:?} … {end:?} in: {error}");
    }
}

/// Rank 2 makes the `odd` call. Only the ranks in `may_finish` need nothing of a rank that differs.
fn expose(odd: Call, usual: Call, may_finish: &[usize]) {
    stage::run(4, |group| {
        let result = if group.rank() == 2 {
            board::mark("fault");
            odd.0(group)
        } else {
            usual.0(group)
        };
        let next = |()| if may_finish.contains(&group.rank()) { group.barrier().wait() } else { Ok(()) };
        let error = result.and_then(next).unwrap_err();
        assert_prompt("exposing a mismatch");
        assert_shows(&error, &odd, &usual);
    });
}

#[test]
fn different_counts() {
    let usual = || call!("all_reduce(sum, 1001 × f32)", all_reduce(vec![0_f32; 1001], Sum));
    expose(call!("all_reduce(sum, 1000 × f32)", all_reduce(vec![0_f32; 1000], Sum)), usual(), &[]);
    expose(call!("all_reduce(sum, 0 × f32)", all_reduce(vec![0_f32; 0], Sum)), usual(), &[]);
}

#[test]
fn different_types_or_operators() {
    let usual = || call!("all_reduce(sum, 8 × f32)", all_reduce([0_f32; 8], Sum));
    expose(call!("all_reduce(sum, 8 × i32)", all_reduce([0_i32; 8], Sum)), usual(), &[]);
    expose(call!("all_reduce(max, 8 × f32)", all_reduce([0_f32; 8], Max)), usual(), &[]);
}

#[test]
fn different_roots() {
    let odd = call!("broadcast(", broadcast([0_u8; 8], 1));
    expose(odd, call!("broadcast(", broadcast([0_u8; 8], 0)), &[0, 1, 3]);
}

#[test]
fn different_uneven_layouts() {
    let odd = call!("all_gather_uneven(", all_gather_uneven([0_u8; 2], &[1, 3, 2, 2]));
    expose(odd, call!("all_gather_uneven(", all_gather_uneven([0_u8; 2], &[2, 2, 2, 2])), &[]);
}

#[test]
fn a_barrier_against_a_broadcast() {
    expose(call!("barrier", barrier()), call!("broadcast(", broadcast([0_u8; 8], 0)), &[0, 1, 3]);
}

#[test]
fn everyone_waits_and_nobody_sends() {
    let odd = call!("broadcast(", broadcast([0_u8; 8], 0));
    expose(odd, call!("broadcast(", broadcast([0_u8; 8], 2)), &[]);
}

#[test]
fn a_root_that_finished_first_learns_on_its_next_call() {
    let odd = call!("broadcast(", broadcast([0_u8; 9], 0));
    let usual = call!("broadcast(", broadcast([0_u8; 8], 0));
    stage::run(3, |group| {
        if group.rank() == 0 {
            usual.0(group).unwrap();
        }
        board::meet("sent");
        match group.rank() {
            1 => _ = usual.0(group),
            2 => assert_shows(&odd.0(group).unwrap_err(), &odd, &usual),
            _ => {}
        }
        board::meet("exposed");
        assert_shows(&group.barrier().wait().unwrap_err(), &odd, &usual);
    });
}

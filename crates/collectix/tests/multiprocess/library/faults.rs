//! A call that cannot end must fail, and its kernel must stop holding the user's stream.

use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::device::Stream;
use collectix::{Error, ErrorKind};

use crate::rank::{self, Path, Rank};

/// Makes a stream wait for a sum that fails, and returns its error once that stream has drained.
fn failed_sum(rank: &Rank, len: usize) -> Error {
    let stream = Stream::new(&rank.device).unwrap();
    let work = rank.group.after(&stream).all_reduce(rank.upload(&vec![1; len]), Sum);
    // This fails only if the failure is known already.
    let _ = work.wait_on(&stream);
    let error = work.wait().unwrap_err();
    stream.synchronize().unwrap();
    error
}

#[test]
fn a_mismatch_is_named_and_frees_the_stream() {
    rank::run(2, Path::Library, |rank| {
        let (_first, other) = (rank.warm_up(&rank.group), rank.group.new_group(&[0, 1]).wait().unwrap());
        let error = failed_sum(&rank, [4, 100_000][rank.me]);
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        // The abort has left the device and the library fit for use.
        drop(rank.through_library(|| rank.warm_up(&other)));
    });
}

#[test]
fn a_rank_that_dies_is_named_and_frees_the_stream() {
    rank::run(2, Path::Library, |rank| {
        let _first = rank.warm_up(&rank.group);
        rank.group.barrier().wait().unwrap();
        if rank.me == 1 {
            // By then rank 0's kernel is waiting for this rank.
            std::thread::sleep(Duration::from_millis(500));
            std::process::exit(0);
        }
        let error = failed_sum(&rank, 4);
        assert_eq!(error.ranks(), [1], "{error}");
    });
}

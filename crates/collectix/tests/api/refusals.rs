//! A call that makes no sense sends nothing, takes no place in the order, and gives its buffer back.

use std::fmt::Debug;

use collectix::ReduceOp::{self, *};
use collectix::{Algorithm, Complex, ErrorKind, Group, Transfer, Work};

use crate::cluster::on_every_link;
use crate::reference::{assert_error, assert_healthy};

/// Only one rank makes the calls, so anything that they sent or counted would spoil the next.
fn on_one_rank(calls: fn(&Group)) {
    on_every_link(3, |group| {
        if group.rank() == 1 {
            calls(&group);
        }
        assert_healthy(&group);
    });
}

#[track_caller]
fn assert_refused<T: Debug>(work: Work<T>, why: &str) -> collectix::Error {
    assert!(work.is_completed());
    let error = work.wait().unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &[why]);
    error
}

#[test]
fn an_operator_that_does_not_suit_the_type() {
    on_one_rank(|group| {
        let (floats, complex) = (vec![1.5_f32; 3], vec![Complex::new(1.0_f32, 2.0)]);
        assert_eq!(
            assert_refused(group.all_reduce(floats.clone(), BitAnd), "f32").take_buffer(),
            Some(floats)
        );
        assert_eq!(
            assert_refused(group.all_reduce(complex.clone(), Min), "complex").take_buffer(),
            Some(complex)
        );
        assert_refused(group.all_reduce(vec![1_f32], ReduceOp::custom("max", &u32::max)), "u32");
        assert_refused(group.all_reduce_sparse(&[1], &[1_f32], 1, Max), "sum and avg");
        assert_error(
            &group.blocking().scan(&mut [1_f32], BitOr).unwrap_err(),
            ErrorKind::InvalidArgument,
            &[],
        );
    });
}

#[test]
fn an_algorithm_that_cannot_run_the_call() {
    on_one_rank(|group| {
        let work = group.with_algorithm(Algorithm::Dissemination).all_reduce(vec![7_u32], Sum);
        let mut error = assert_refused(work, "those that can are");
        assert_eq!(error.take_buffer::<Vec<i32>>(), None);
        assert_eq!(error.take_buffer(), Some(vec![7_u32]));
    });
}

#[test]
fn a_rank_that_the_group_does_not_have() {
    on_one_rank(|group| {
        assert_eq!(
            assert_refused(group.broadcast(vec![7_u32], 3), "rank 3").take_buffer(),
            Some(vec![7_u32])
        );
        assert_eq!(assert_refused(group.send(vec![7_u32], 3, 0), "rank 3").take_buffer(), Some(vec![7_u32]));
        assert_refused(group.recv(vec![7_u32], usize::MAX, 0), "the last rank is 2");
        assert_refused(group.gather_value(&1, 3), "rank 3");
        assert_refused(group.new_group(&[1, 3]), "rank 3");
        let batch = [0, 3].map(|to| Transfer::Send { buffer: vec![7_u32], to, tag: 0 });
        assert_eq!(assert_refused(group.batch(batch), "rank 3").take_buffer(), Some(vec![vec![7_u32]; 2]));
    });
}

#[test]
fn lengths_that_do_not_fit() {
    on_one_rank(|group| {
        let four = || vec![7_u32; 4];
        assert_eq!(assert_refused(group.reduce_scatter(four(), Sum), "divide").take_buffer(), Some(four()));
        let mut error = assert_refused(group.all_gather_into(four(), four()), "must have 12");
        assert_eq!(error.take_buffer(), Some((four(), four())));
        assert_refused(group.all_gather_uneven(four(), &[4, 4]), "2 lengths for 3 ranks");
        assert_refused(group.all_gather_uneven(four(), &[4, 5, 4]), "must have 5");
        assert_refused(group.all_gather_uneven(four(), &[usize::MAX, 4, 4]), "too long");
        assert_refused(group.all_gather_uneven(four(), &[usize::MAX / 4, 4, 4]), "all_gather_uneven");
        assert_refused(group.scatter(four(), usize::MAX, 0), "too long");
        assert_refused(group.all_to_all_uneven(four(), &[1, 2, 1], &[1, 1, 1]), "itself");
        assert_refused(group.all_gather_coalesced(vec![four()], vec![four(); 2]), "1 parts for 2 wholes");
        assert_refused(group.all_reduce_sparse(&[1, 2], &four(), 3, Sum), "width 3");
    });
}

#[test]
fn a_missing_value_or_a_bad_list_of_members() {
    on_one_rank(|group| {
        assert_refused(group.broadcast_value::<u32>(None, 1), "no value");
        assert_refused(group.new_group(&[0, 1, 1]), "twice");
        assert_refused(group.new_group(&[0, 2]), "not listed");
        assert_refused(group.new_group(&[]), "not listed");
    });
}

//! Short calls that are queued behind each other run side by side, and nobody can tell but by the time.

use collectix::{ErrorKind, Group, ReduceOp, Work, bf16};
use collectix_core::algorithm::Collective::AllReduce;

use crate::cluster::{finish, on_every_link, with_every_link};
use crate::reference::{Random, algorithms, assert_error, message};

/// Makes the calls one by one, and then again with each rank keeping another number in flight.
fn assert_same_when_queued<T: PartialEq>(group: &Group, calls: usize, start: impl Fn(usize) -> Work<T>) {
    let one_by_one = Vec::from_iter((0..calls).map(|call| start(call).wait().unwrap()));
    let in_flight = [calls, 7, 1][group.rank() % 3];
    let batch = |first| finish((first..calls.min(first + in_flight)).map(&start));
    assert!((0..calls).step_by(in_flight).flat_map(batch).eq(one_by_one), "{group:?}");
}

#[test]
fn queued_all_reduces_have_the_bits_of_single_ones_under_every_algorithm() {
    for size in [2, 5] {
        on_every_link(size, |group| {
            let mut random = Random::seeded(size);
            let lengths = Vec::from_iter((0..40).map(|_| random.pick(&[0, 1, 5, 256, 3001, 20_000])));
            let values = |call: usize| (0..lengths[call]).map(move |at| 1.0 / (at + call + 1) as f32);
            let scale = (group.rank() + 1) as f32 / 7.0;
            for &algorithm in algorithms(AllReduce) {
                let group = group.with_algorithm(algorithm);
                assert_same_when_queued(&group, lengths.len(), |call| {
                    group.all_reduce(Vec::from_iter(values(call).map(|value| value * scale)), ReduceOp::Avg)
                });
            }
            // Its partial results lie in scratch memory, of which each call needs its own.
            assert_same_when_queued(&group, lengths.len(), |call| {
                let values = values(call).take(3001).map(|value| bf16::from_f32(value * scale));
                group.all_reduce(Vec::from_iter(values), ReduceOp::Sum)
            });
        });
    }
}

#[test]
fn runs_of_different_collectives_keep_their_order() {
    on_every_link(4, |group| {
        assert_same_when_queued(&group, 700, |call| {
            let own = message(call + group.rank(), 1000);
            match call / 20 % 7 {
                0 | 1 => group.broadcast(own, call / 50 % 4),
                2 => group.all_gather(own),
                3 => group.all_to_all(own),
                4 => group.reduce_scatter(own, ReduceOp::Max),
                5 => group.scan(own, ReduceOp::Sum),
                _ => group.reduce(own, ReduceOp::Sum, 1),
            }
        });
    });
}

/// The later calls have more bytes than a link holds or a credit covers.
#[test]
fn a_call_ends_although_the_peer_has_not_made_the_later_ones() {
    with_every_link(2, |groups| {
        let start = |rank: usize| groups[rank].all_reduce(vec![1_u32; 4000], ReduceOp::Sum);
        for ahead in Vec::from_iter((0..600).map(|_| start(0))) {
            assert_eq!(finish([start(1), ahead]), [[2; 4000]; 2]);
        }
    });
}

#[test]
fn a_mismatch_in_a_queued_call_names_that_call() {
    on_every_link(2, |group| {
        let start =
            |call| group.all_reduce(vec![1; 4 + usize::from(call == 30) * group.rank()], ReduceOp::Sum);
        for (call, work) in Vec::from_iter((0..60).map(start)).into_iter().enumerate() {
            match work.wait() {
                Ok(sums) => assert!(call < 30 && sums == [2; 4]),
                Err(error) => assert_error(&error, ErrorKind::Mismatch, &["#31", "4 × i32", "5 × i32"]),
            }
        }
    });
}

//! The numeric promise, for every algorithm of every reduction.

use std::fmt::Debug;

use collectix::ReduceOp::{self, *};
use collectix::{Element, ErrorKind, F8E4M3, F8E5M2, Group, bf16, f16};
use collectix_core::algorithm::Collective::*;

use crate::cluster::{Link, on_every_link};
use crate::reference::{Random, algorithms, assert_error, tile};

/// Reduces `own` in every way that yields the result over all ranks, and checks it where it lands.
fn in_every_reduction<T: Element + Debug>(group: &Group, own: T, op: ReduceOp, is_right: fn(T) -> bool) {
    let last = group.size() - 1;
    for collective in [AllReduce, Reduce, ReduceScatter, Scan] {
        for &algorithm in algorithms(collective) {
            let (forced, mut data) = (group.with_algorithm(algorithm), vec![own; 37 * group.size()]);
            let blocking = forced.blocking();
            match collective {
                AllReduce => blocking.all_reduce(&mut data, op),
                Reduce => blocking.reduce(&mut data, op, last),
                Scan => blocking.scan(&mut data, op),
                _ => blocking.reduce_scatter(&std::mem::replace(&mut data, vec![own; 37]), &mut data, op),
            }
            .unwrap();
            if group.rank() == last || matches!(collective, AllReduce | ReduceScatter) {
                let wrong = data.into_iter().find(|&value| !is_right(value));
                assert!(wrong.is_none(), "{collective} by {algorithm} with {op:?} gave {wrong:?}");
            }
        }
    }
}

#[test]
fn the_average_of_one_to_four_is_two_and_a_half() {
    on_every_link(4, |group| {
        let own = group.rank() as f32 + 1.0;
        in_every_reduction(&group, own, Avg, |mean| mean == 2.5);
        in_every_reduction(&group, bf16::from_f32(own), Avg, |mean| mean.to_f32() == 2.5);
        assert_eq!(group.all_reduce_coalesced(vec![vec![own]], Avg).wait().unwrap(), [[2.5]]);
        assert_eq!(group.all_reduce_sparse(&[9], &[own], 1, Avg).wait().unwrap().values, [2.5]);
    });
}

#[test]
fn narrow_floats_round_once() {
    // One rank holds a number so large that adding 1 to it changes nothing in its own type.
    Link::Mixed.run(5, |group| {
        for large_rank in [0, 3] {
            let own = |large| if group.rank() == large_rank { large } else { 1.0 };
            in_every_reduction(&group, bf16::from_f32(own(256.0)), Sum, |sum| sum.to_f32() == 260.0);
            in_every_reduction(&group, f16::from_f32(own(2048.0)), Sum, |sum| sum.to_f32() == 2052.0);
            in_every_reduction(&group, F8E4M3::from_f32(own(16.0)), Sum, |sum| sum.to_f32() == 20.0);
            in_every_reduction(&group, F8E5M2::from_f32(own(8.0)), Sum, |sum| sum.to_f32() == 12.0);
        }
    });
}

#[test]
fn an_average_does_not_overflow_on_the_way() {
    Link::Mixed.run(5, |group| {
        in_every_reduction(&group, f16::MAX, Avg, |mean| mean == f16::MAX);
        in_every_reduction(&group, bf16::MAX, Avg, |mean| mean == bf16::MAX);
        in_every_reduction(&group, F8E4M3::from_f32(448.0), Avg, |mean| mean.to_f32() == 448.0);
        in_every_reduction(&group, i8::MIN, Avg, |mean| mean == i8::MIN);
        in_every_reduction(&group, u128::MAX, Avg, |mean| mean == u128::MAX);
    });
}

#[test]
fn nan_wins_min_and_max_whichever_rank_has_it() {
    Link::Mixed.run(5, |group| {
        for (nan_rank, op) in (0..5).flat_map(|rank| [(rank, Min), (rank, Max)]) {
            let own = if group.rank() == nan_rank { -f32::NAN } else { group.rank() as f32 };
            in_every_reduction(&group, own, op, |result| result.is_nan() && result.is_sign_positive());
            in_every_reduction(&group, f16::from_f32(own), op, f16::is_nan);
        }
    });
}

#[test]
fn each_rank_premultiplies_by_its_own_factor() {
    on_every_link(5, |group| {
        let op = PreMulSum(f64::from(1 << group.rank()));
        in_every_reduction(&group, 3.0_f32, op, |sum| sum == 93.0);
        in_every_reduction(&group, bf16::from_f32(3.0), op, |sum| sum.to_f32() == 93.0);
    });
}

#[test]
fn bools_reduce_to_bytes_of_zero_or_one() {
    Link::Mixed.run(4, |group| {
        let is_true: fn(bool) -> bool = |value| bytemuck::bytes_of(&value) == [1];
        let is_false: fn(bool) -> bool = |value| bytemuck::bytes_of(&value) == [0];
        for (op, is_right) in [(Sum, is_true), (Product, is_false), (Min, is_false), (Max, is_true)] {
            in_every_reduction(&group, group.rank() != 2, op, is_right);
            in_every_reduction(&group, true, op, is_true);
        }
    });
}

#[test]
fn a_custom_operator_sees_each_contribution_once() {
    on_every_link(5, |group| {
        let op = ReduceOp::custom("sum_plus_one", &|a: u32, b: u32| a + b + 1);
        in_every_reduction(&group, 10_u32.pow(group.rank() as u32), op, |sum| sum == 11_115);
    });
}

#[test]
fn a_custom_operator_that_panics_fails_every_rank() {
    on_every_link(3, |group| {
        let op = ReduceOp::custom("broken", &|_: u32, _: u32| -> u32 {
            std::panic::resume_unwind(Box::new("on purpose"))
        });
        let error = group.all_reduce(vec![1_u32; 10], op).wait().unwrap_err();
        assert_error(&error, ErrorKind::Panic, &["on purpose"]);
    });
}

#[test]
fn all_ranks_and_reruns_get_the_same_bits_close_to_the_true_sum() {
    let data = |rank| Random::seeded(rank).floats(1009);
    let sums = |group: Group| -> Vec<Vec<f32>> {
        let sum =
            |&algorithm| group.with_algorithm(algorithm).all_reduce(tile(&data(group.rank()), 20_000), Sum);
        algorithms(AllReduce).iter().map(|algorithm| sum(algorithm).wait().unwrap()).collect()
    };
    let inputs: Vec<_> = (0..7).map(data).collect();
    for link in Link::ALL {
        let results = [link.run(7, sums), link.run(7, sums)].concat();
        assert!(results.iter().all(|result| *result == results[0]), "over {link:?}");
        for (at, &sum) in results[0].iter().flat_map(|sums| sums[..1009].iter().enumerate()) {
            let terms = inputs.iter().map(|input| f64::from(input[at]));
            let bound = 7.0 * f64::from(f32::EPSILON) * terms.clone().map(f64::abs).sum::<f64>();
            assert!((f64::from(sum) - terms.sum::<f64>()).abs() <= bound);
        }
    }
}

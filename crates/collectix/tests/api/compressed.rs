//! Compressed calls keep the documented bound on any values, and give every rank the same bits.

use std::iter::zip;

use collectix::ReduceOp::{Avg, Max, PreMulSum, Sum};
use collectix::{Algorithm, Codec, Element, ErrorKind, Group, ReduceOp, bf16, f16};

use crate::cluster::{Link, finish, with_every_link};
use crate::reference::{Random, assert_error};

const BLOCK: usize = 64;

/// One vector for each rank. All have blocks of like magnitude in the same places, so that no rank's errors are negligible.
fn hostile(random: &mut Random, ranks: usize, len: usize) -> Vec<Vec<f32>> {
    let mut vectors = vec![Vec::new(); ranks];
    for start in (0..len).step_by(BLOCK) {
        let (scale, kind) = (2_f64.powi(random.below(260) as i32 - 150), random.below(8));
        for vector in &mut vectors {
            vector.extend((start..len.min(start + BLOCK)).map(|index| match (kind, random.below(100)) {
                (0, 0) => random.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
                (1, 0) => (scale * 1000.0) as f32,
                (2, _) => random.pick(&[0.0, -0.0, f32::from_bits(1)]),
                // Halfway between two of int4's levels, so that all ranks' errors have the same sign.
                (3, _) => (scale * if index % BLOCK == 0 { 7.0 } else { 2.5 }) as f32,
                _ => (scale * f64::from(random.bits() as i32) / f64::from(i32::MAX)) as f32,
            }));
        }
    }
    vectors
}

/// Compares a result with the bound of `docs/compression.md`. `terms` are the ranks' vectors, or their parts of them.
#[track_caller]
fn assert_within_bound(result: &[f32], terms: &[&[f32]], (codec, roundings): (Codec, i32), divisor: f64) {
    let ranks = terms.len() as f64;
    for (index, &found) in result.iter().enumerate() {
        let block = match codec {
            Codec::Bf16 => index..index + 1,
            _ => index / BLOCK * BLOCK..result.len().min(index / BLOCK * BLOCK + BLOCK),
        };
        let blocks =
            || terms.iter().map(|term| term[block.clone()].iter().map(|value| f64::from(value.abs())));
        let magnitude: f64 =
            blocks().map(|block| block.filter(|it| it.is_finite()).fold(0.0, f64::max)).sum();
        let error: f64 = match codec {
            Codec::Bf16 => 1.0 / 256.0,
            Codec::Int8 => 1.0 / 250.0,
            _ if blocks().flatten().all(f64::is_finite) => 1.0 / 13.0,
            _ => 1.0 / 11.0,
        };
        let share = (1.0 + error).powi(roundings) - 1.0 + ranks * f64::from(f32::EPSILON);
        let bound = share * magnitude / divisor + (ranks + 1.0) * f64::from(f32::MIN_POSITIVE);
        let exact = terms.iter().map(|term| f64::from(term[index])).sum::<f64>() / divisor;
        let found = f64::from(found);
        let is_right = (found - exact).abs() <= bound || found == exact || found.is_nan() && exact.is_nan();
        assert!(is_right, "{codec}, {ranks} ranks: element {index} is {found:e}, not {exact:e} ± {bound:e}");
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn check_both_calls(groups: &[Group], random: &mut Random, len: usize) {
    let (ranks, codec, op) = (groups.len(), random.pick(Codec::ALL), random.pick(&[Sum, Avg]));
    let divisor = if matches!(op, Avg) { ranks as f64 } else { 1.0 };
    let groups = Vec::from_iter(groups.iter().map(|group| group.compressed(codec)));
    let terms = hostile(random, ranks, len);
    let cut = |range: std::ops::Range<usize>| Vec::from_iter(terms.iter().map(|term| &term[range.clone()]));

    let sums = finish(zip(&groups, &terms).map(|(group, term)| group.all_reduce(term.clone(), op)));
    assert!(sums.iter().all(|sum| bits(sum) == bits(&sums[0])));
    assert_within_bound(&sums[0], &cut(0..len), (codec, 2), divisor);

    let mut bounds = Vec::from_iter((1..ranks).map(|_| random.below(len + 1)).chain([0, len]));
    bounds.sort_unstable();
    let lengths = Vec::from_iter(bounds.windows(2).map(|pair| pair[1] - pair[0]));
    let parts =
        zip(&groups, &terms).map(|(group, term)| group.reduce_scatter_uneven(term.clone(), &lengths, op));
    for (part, pair) in zip(finish(parts), bounds.windows(2)) {
        assert_within_bound(&part, &cut(pair[0]..pair[1]), (codec, 1), divisor);
    }
}

#[test]
fn the_bound_holds_on_hostile_values_over_every_link() {
    let random = &mut Random::seeded(0);
    for ranks in [1, 2, 5] {
        with_every_link(ranks, |groups| {
            for len in [0, 1, 63, 64, 65, 1000, 1025].into_iter().chain([(); 8].map(|()| random.below(3000)))
            {
                check_both_calls(&groups, random, len);
            }
        });
    }
}

#[test]
fn the_bound_does_not_grow_with_the_ranks() {
    let (groups, random) = (Link::Local.groups(48), &mut Random::seeded(1));
    (0..6).for_each(|_| check_both_calls(&groups, random, 700));
}

#[test]
fn vectors_of_many_rounds_get_what_their_blocks_get_alone() {
    let pattern = hostile(&mut Random::seeded(2), 4, 7 * BLOCK);
    with_every_link(4, |groups| {
        for &codec in Codec::ALL {
            let term = |rank: usize| pattern[rank].repeat(2500);
            let sums = finish(groups.iter().map(|it| it.compressed(codec).all_reduce(term(it.rank()), Avg)));
            assert!(sums.iter().all(|sum| bits(sum) == bits(&sums[0])));
            // Each rank owns other blocks and rounds none of its own, so the repeats differ.
            for repeat in sums[0].chunks(7 * BLOCK).step_by(97).chain(sums[0].rchunks(7 * BLOCK).take(1)) {
                assert_within_bound(
                    repeat,
                    &Vec::from_iter(pattern.iter().map(|it| &it[..])),
                    (codec, 2),
                    4.0,
                );
            }
        }
    });
}

#[test]
fn an_outlier_changes_no_bit_outside_its_block() {
    let (groups, random) = (Link::Local.groups(3), &mut Random::seeded(3));
    let terms = [(); 3].map(|()| random.floats(1000));
    for codec in [Codec::Int8, Codec::Int4] {
        let sum = |outlier: Option<f32>| {
            let mut terms = terms.clone();
            terms[1][500] = outlier.unwrap_or(terms[1][500]);
            finish(zip(&groups, terms).map(|(group, term)| group.compressed(codec).all_reduce(term, Sum)))
                .remove(0)
        };
        for outlier in [1e30, f32::MAX, f32::NAN, f32::NEG_INFINITY] {
            let (mut with, mut without) = (sum(Some(outlier)), sum(None));
            assert_eq!(with[500].is_finite(), outlier.is_finite());
            [&mut with, &mut without].into_iter().for_each(|sum| sum[448..512].fill(0.0));
            assert_eq!(bits(&with), bits(&without));
        }
    }
}

#[test]
fn every_float_type_and_form_of_call_gets_what_f32_gets() {
    fn check<T: Element + Into<f64>>(groups: &[Group], op: ReduceOp, from: fn(f32) -> T, precision: f64) {
        let term = |group: &Group| {
            Vec::from_iter((0..900).map(|at| ((at * 7 + group.rank() * 31) % 200) as f32 - 90.0))
        };
        let narrow = |group: &Group| Vec::from_iter(term(group).into_iter().map(from));
        let assert_alike = |found: Vec<Vec<T>>, expected: &[Vec<f32>]| {
            assert_eq!(found.concat().len(), expected.concat().len());
            for (found, expected) in zip(found.concat(), expected.concat()) {
                assert!(
                    (found.into() - f64::from(expected)).abs()
                        <= precision * f64::from(expected.abs()) + 1e-9
                );
            }
        };
        let sums = finish(groups.iter().map(|group| group.all_reduce(term(group), op)));
        assert_alike(finish(groups.iter().map(|group| group.all_reduce(narrow(group), op))), &sums);
        // The buffers end within blocks.
        let cut = |group: &Group| Vec::from_iter(narrow(group).chunks(37).map(<[T]>::to_vec));
        let lists = finish(groups.iter().map(|group| group.all_reduce_coalesced(cut(group), op)));
        assert_alike(lists.iter().map(|list| list.concat()).collect(), &sums);
        let parts = finish(groups.iter().map(|group| group.reduce_scatter(term(group), op)));
        assert_alike(finish(groups.iter().map(|group| group.reduce_scatter(narrow(group), op))), &parts);
    }

    with_every_link(4, |groups| {
        for (codec, op) in [(Codec::Bf16, Sum), (Codec::Int8, Avg), (Codec::Int4, PreMulSum(0.5))] {
            let groups = Vec::from_iter(groups.iter().map(|group| group.compressed(codec)));
            check(&groups, op, f32::from, 0.0);
            check(&groups, op, f64::from, 1e-6);
            check(&groups, op, f16::from_f32, 1.0 / 2048.0);
            check(&groups, op, bf16::from_f32, 1.0 / 256.0);
        }
    });
}

#[test]
fn the_links_carry_only_the_codes() {
    for (codec, block_bytes) in [(Codec::Bf16, 128), (Codec::Int8, 66), (Codec::Int4, 34)] {
        let groups = Link::Local.groups(4);
        finish(groups.iter().map(|group| group.compressed(codec).all_reduce(vec![1_f32; 4000 * BLOCK], Sum)));
        let received: u64 = groups[0].flight_record().peers.iter().map(|peer| peer.bytes_received).sum();
        assert_eq!(received, 2 * 3000 * block_bytes);
    }
}

#[test]
fn ranks_that_differ_in_codec_get_a_mismatch() {
    for (odd, shown) in [(Some(Codec::Int4), "× f32, compressed to int4)"), (None, "× f32) at")] {
        with_every_link(3, |groups| {
            let codec = |group: &Group| if group.rank() == 1 { odd } else { Some(Codec::Int8) };
            let start = |group: &Group| group.compressed(codec(group)).all_reduce(vec![1_f32; 500], Sum);
            for work in Vec::from_iter(groups.iter().map(start)) {
                assert_error(&work.wait().unwrap_err(), ErrorKind::Mismatch, &["compressed to int8", shown]);
            }
        });
    }
}

#[test]
fn what_cannot_be_compressed_is_refused_and_other_calls_stay_exact() {
    let groups = Vec::from_iter(Link::Local.groups(2).iter().map(|group| group.compressed(Codec::Int4)));
    for group in &groups {
        let refusals = [
            (group.all_reduce([1_u64], Sum).wait().map(drop), "only f16, bf16, f32 and f64"),
            (group.all_reduce([1_f32], Max).wait().map(drop), "only a sum or an average"),
            (group.reproducible().all_reduce([1_f32], Sum).wait().map(drop), "not reproducible"),
            (
                group.with_algorithm(Algorithm::Ring).all_reduce([1_f32], Sum).wait().map(drop),
                "direct, two_level",
            ),
        ];
        for (result, why) in refusals {
            assert_error(&result.unwrap_err(), ErrorKind::InvalidArgument, &[why]);
        }
    }
    assert_eq!(finish(groups.iter().map(|group| group.scan([1.0, 1e-3_f32], Sum)))[1], [2.0, 2e-3]);
    assert_eq!(finish(groups.iter().map(|group| group.compressed(None).all_reduce([1, 2], Sum)))[0], [2, 4]);
}

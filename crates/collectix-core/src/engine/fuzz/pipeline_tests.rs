//! Short calls. Queued ones share their exchanges, and none depends on a later one.

use super::Choices;
use super::calls::{self, CheckedBuffers, GROUPS, RankCall};
use super::harness::Harness;
use crate::algorithm::Collective::AllReduce;
use crate::call::Call;
use crate::dtype::DType;
use crate::engine::Request;
use crate::layout::Layout;
use crate::reduce::ReduceOp;

/// Queues this many all-reduces on one rank.
fn start_all_reduces(harness: &mut Harness, rank: usize, calls: usize, len: usize) {
    let size = harness.engines.len();
    for _ in 0..calls {
        let request = Call::new(AllReduce, DType::U8, Layout::Flat(len)).reducing(ReduceOp::Sum).into();
        let buffers =
            CheckedBuffers { output: vec![1; len], expected: vec![size as u8; len], ..Default::default() };
        harness.plan(vec![RankCall { rank, group: GROUPS[0], request, algorithm: None, buffers }]);
        harness.start_next(rank);
    }
}

#[test]
fn a_hundred_calls_take_about_as_many_exchanges_as_two() {
    let exchanges = |size: usize, calls| {
        let mut harness = Harness::new(size, usize::MAX, 1 << 16, false);
        (0..size).for_each(|rank| start_all_reduces(&mut harness, rank, calls, 16));
        (1..).find(|_| {
            (0..size * size).for_each(|pair| _ = harness.carry(pair / size, pair % size, usize::MAX));
            (0..size).for_each(|rank| while harness.pass(rank) {});
            harness.pending == 0
        })
    };
    for size in [2, 4, 8] {
        assert_eq!(exchanges(size, 100), exchanges(size, 2), "on {size} ranks");
    }
}

/// Rank 1 makes each call only when rank 0's last has ended, and the link takes only the frames that rank 1 has read.
#[test]
fn a_call_ends_while_the_frames_of_later_ones_are_stuck() {
    const LEN: usize = 8000;
    let mut harness = Harness::new(2, usize::MAX, 1 << 16, true);
    harness.connect(0, 1);
    start_all_reduces(&mut harness, 0, 300, LEN);
    for left in (0..300).rev() {
        start_all_reduces(&mut harness, 1, 1, LEN);
        let has_ended = (0..20_000).any(|_| {
            if harness.engines[1].queued(GROUPS[0]) > 0 {
                harness.carry(0, 1, 100);
            }
            harness.carry(1, 0, usize::MAX);
            [0, 1].into_iter().for_each(|rank| _ = harness.pass(rank));
            harness.pending == left
        });
        assert!(has_ended, "with {left} calls left");
    }
}

#[test]
fn runs_of_like_calls_are_right_however_the_ranks_and_the_links_are_interleaved() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, capacity) = (random.usize(2..6), [1, 200, 5000, 1 << 21][random.usize(..4)]);
        let mut harness = Harness::new(size, capacity, [96, 4096][random.usize(..2)], random.bool());
        for _ in 0..5 {
            let shape: Vec<u8> = (0..16).map(|_| random.u8(..)).collect();
            for number in 0..random.usize(1..12) {
                let parts = calls::invent(&mut Choices(&shape), number, size, (0, 1), false);
                if matches!(parts[0].request, Request::Collective(_)) {
                    harness.plan(parts);
                }
            }
        }
        for _ in 0..2000 {
            let (rank, other) = (random.usize(..size), random.usize(..size));
            match random.u8(..8) {
                0 | 1 => harness.start_next(rank),
                2..5 if rank != other => {
                    _ = harness.carry(rank, other, [45, 100, usize::MAX][random.usize(..3)])
                }
                _ => _ = harness.pass(rank),
            }
        }
        harness.finish();
    }
}

/// A call that takes the fast path to its end is never pending.
#[test]
fn a_rank_that_serves_one_sided_accesses_keeps_its_fast_path() {
    let mut harness = Harness::new(2, usize::MAX, 1 << 16, false);
    harness.connect(0, 1);
    harness.engines[0].serve(GROUPS[0]);
    // The first call makes the program that the fast path recalls.
    for is_fast in [false, true] {
        start_all_reduces(&mut harness, 1, 1, 16);
        harness.pass(1);
        harness.carry(1, 0, usize::MAX);
        start_all_reduces(&mut harness, 0, 1, 16);
        assert_eq!(harness.pending, if is_fast { 1 } else { 2 });
        harness.finish();
    }
}

//! The library's results, beside answers that each rank works out alone.

use collectix::ReduceOp::{Avg, Sum};
use collectix::device::DeviceBuffer;
use collectix::{Transfer, bf16};

use crate::rank::{self, Path};
use crate::rig::{pattern, upload};

const LEN: usize = 300_001;

fn sum(len: usize) -> Vec<u32> {
    pattern(0, len).into_iter().zip(pattern(1, len)).map(|(first, second)| first + second).collect()
}

fn both(len: usize) -> Vec<u32> {
    [pattern(0, len), pattern(1, len)].concat()
}

fn download(buffers: &[DeviceBuffer<u32>]) -> Vec<Vec<u32>> {
    buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect()
}

/// `scripts/check-gpu` runs this one first, to learn whether the machine allows two ranks.
#[test]
fn two_ranks_sum() {
    rank::run(2, Path::Library, |rank| drop(rank.through_library(|| rank.warm_up(&rank.group))));
}

#[test]
fn each_collective_is_exact() {
    rank::run(2, Path::Library, |rank| {
        let (group, mine) = (&rank.group, rank.me * LEN..(rank.me + 1) * LEN);
        let (own, zeros) = (|len| rank.upload(&pattern(rank.me, len)), |len| rank.upload(&vec![0; len]));

        let reduced = rank.through_library(|| group.all_reduce(own(LEN), Sum).wait().unwrap());
        assert!(reduced.to_vec().unwrap() == sum(LEN));
        let received = rank.through_library(|| group.broadcast(own(LEN), 1).wait().unwrap());
        assert!(received.to_vec().unwrap() == pattern(1, LEN));
        let (_, whole) =
            rank.through_library(|| group.all_gather_into(own(LEN), zeros(2 * LEN)).wait().unwrap());
        assert!(whole.to_vec().unwrap() == both(LEN));
        let (_, part) =
            rank.through_library(|| group.reduce_scatter_into(own(2 * LEN), zeros(LEN), Sum).wait().unwrap());
        assert!(part.to_vec().unwrap() == sum(2 * LEN)[mine.clone()]);
        let (_, parts) =
            rank.through_library(|| group.all_to_all_into(own(2 * LEN), zeros(2 * LEN)).wait().unwrap());
        assert!(
            parts.to_vec().unwrap()
                == [0, 1].map(|from| pattern(from, 2 * LEN)[mine.clone()].to_vec()).concat()
        );

        let narrow = upload(&rank.device, &[bf16::from_f32([1.0, 4.0][rank.me]); 9]);
        let mean = rank.through_library(|| group.all_reduce(narrow, Avg).wait().unwrap());
        assert_eq!(mean.to_vec().unwrap(), [bf16::from_f32(2.5); 9]);
    });
}

#[test]
fn an_uneven_all_to_all_is_exact() {
    /// By sender, and then by receiver.
    const LENGTHS: [[usize; 2]; 2] = [[3, LEN], [0, 70]];
    rank::run(2, Path::Library, |rank| {
        let message = |from: usize, to: usize| pattern(2 * from + to, LENGTHS[from][to]);
        let input = rank.upload(&[0, 1].map(|to| message(rank.me, to)).concat());
        let expected = [0, 1].map(|from| message(from, rank.me)).concat();
        let (output, received) = (rank.upload(&vec![0; expected.len()]), LENGTHS.map(|row| row[rank.me]));
        let (_, output) = rank.through_library(|| {
            rank.group.all_to_all_uneven_into(input, output, &LENGTHS[rank.me], &received).wait().unwrap()
        });
        assert!(output.to_vec().unwrap() == expected);
    });
}

#[test]
fn coalesced_calls_are_exact() {
    const LENGTHS: [usize; 2] = [5, LEN];
    rank::run(2, Path::Library, |rank| {
        let group = &rank.group;
        let own = |parts| Vec::from(LENGTHS.map(|len| rank.upload(&pattern(rank.me, parts * len))));
        let zeros = |parts| Vec::from(LENGTHS.map(|len| rank.upload(&vec![0; parts * len])));

        let sums = rank.through_library(|| group.all_reduce_coalesced(own(1), Sum).wait().unwrap());
        assert!(download(&sums) == LENGTHS.map(sum));
        let (_, wholes) =
            rank.through_library(|| group.all_gather_coalesced(own(1), zeros(2)).wait().unwrap());
        assert!(download(&wholes) == LENGTHS.map(both));
        let (_, parts) =
            rank.through_library(|| group.reduce_scatter_coalesced(own(2), zeros(1), Sum).wait().unwrap());
        assert!(download(&parts) == LENGTHS.map(|len| sum(2 * len)[rank.me * len..][..len].to_vec()));
    });
}

#[test]
fn a_message_passes_each_way() {
    rank::run(2, Path::Library, |rank| {
        let (_first, group) = (rank.warm_up(&rank.group), &rank.group);
        for sender in [0, 1] {
            let buffer = rank.upload(&pattern(rank.me, LEN));
            let buffer = rank.through_library(|| {
                let work = if rank.me == sender {
                    group.send(buffer, 1 - sender, 0)
                } else {
                    group.recv(buffer, sender, 0)
                };
                work.wait().unwrap()
            });
            assert!(buffer.to_vec().unwrap() == pattern(sender, LEN));
        }
    });
}

/// The library deadlocks if both ranks queue a large send ahead of their receive.
#[test]
fn a_batch_in_which_both_send_first_ends() {
    rank::run(2, Path::Library, |rank| {
        let (_first, peer, len) = (rank.warm_up(&rank.group), 1 - rank.me, 10 * LEN);
        let transfers = [
            Transfer::Send { buffer: rank.upload(&pattern(rank.me, len)), to: peer, tag: 0 },
            Transfer::Recv { buffer: rank.upload(&vec![0; len]), from: peer, tag: 0 },
        ];
        assert!(rank.group.batch(transfers).wait().unwrap()[1].to_vec().unwrap() == pattern(peer, len));
    });
}

#[test]
fn a_rank_may_pass_host_memory() {
    rank::run(2, Path::Library, |rank| {
        let (_first, own) = (rank.warm_up(&rank.group), pattern(rank.me, LEN));
        let found = match rank.me {
            0 => rank.group.all_reduce(rank.upload(&own), Sum).wait().unwrap().to_vec().unwrap(),
            _ => rank.group.all_reduce(own, Sum).wait().unwrap(),
        };
        assert!(found == sum(LEN));
        drop(rank.through_library(|| rank.warm_up(&rank.group)));
    });
}

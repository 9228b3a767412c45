//! A parked group is woken whatever it waits for: a frame, a credit or room.

use std::sync::Arc;

use super::Choices;
use super::calls::{self, RankCall};
use super::harness::Harness;
use crate::engine::Request;
use crate::frame::GroupId;
use crate::roster::Roster;
use crate::topology::Topology;

const GROUPS: usize = 40;

/// Each rank makes one collective on every group, in an order of its own. Returns the most groups that were parked.
fn run(seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let input: Vec<u8> = (0..1 << 14).map(|_| random.u8(..)).collect();
    let choices = &mut Choices(&input);
    let (size, capacity) = (2 + choices.below(2), choices.pick(&[1, 200, 5000, 1 << 21]));
    let segment = choices.pick(&[96, 4096, 1 << 16]);
    let mut harness = Harness::new(size, capacity, segment, choices.flip());
    let topology = Arc::new(Topology::one_host(size));

    let mut planned = Vec::new();
    for number in 0..GROUPS {
        let group = GroupId { key: 2, epoch: number as u32 };
        for (rank, engine) in harness.engines.iter_mut().enumerate() {
            engine.open(Arc::new(Roster::all(group, "group".into(), rank, topology.clone())));
        }
        let parts = calls::invent(choices, number, size, (0, 1), segment >= 4096);
        if matches!(parts[0].request, Request::Collective(_)) {
            planned.extend(parts.into_iter().map(|part| RankCall { group, ..part }));
        }
    }
    random.shuffle(&mut planned);
    harness.plan(planned);

    let mut most_parked = 0;
    for _ in 0..1000 {
        let (rank, other) = (random.usize(..size), random.usize(..size));
        match random.u8(..8) {
            0 | 1 => harness.start_next(rank),
            2 if rank != other => _ = harness.carry(rank, other, [45, 100, usize::MAX][random.usize(..3)]),
            _ => _ = harness.pass(rank),
        }
        most_parked = most_parked.max(harness.engines[rank].parked.ids().len());
    }
    harness.finish();
    most_parked
}

#[test]
fn calls_on_many_groups_in_any_order_all_end_with_the_right_result() {
    let most_parked = (0..300).map(run).max();
    assert!(most_parked > Some(GROUPS / 4), "only {most_parked:?} groups were parked");
}

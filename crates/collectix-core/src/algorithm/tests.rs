//! The verifier proves the algorithms right. These tests check that they are as cheap as they claim.

use super::Algorithm::{self, *};
use super::Collective::{self, *};
use super::Problem;
use crate::plan::Schedule;
use crate::topology::Topology;

fn chunks_sent(schedule: &Schedule) -> usize {
    schedule.sends.iter().map(|(send, _)| send.from.chunks.len()).sum()
}

fn plans(
    collective: Collective,
    algorithm: Algorithm,
    topology: &Topology,
) -> impl Iterator<Item = Schedule> {
    (0..topology.ranks()).map(move |rank| Problem::new(collective, topology).plan(algorithm, rank))
}

#[test]
fn bandwidth_optimal_all_reduces_send_all_other_parts_twice() {
    let any_count = [Ring, Bruck, Bcube, Direct].into_iter().flat_map(|any| [(any, 7), (any, 12), (any, 16)]);
    for (algorithm, ranks) in any_count.chain([(HalvingDoubling, 16)]) {
        for schedule in plans(AllReduce, algorithm, &Topology::one_host(ranks)) {
            assert_eq!(chunks_sent(&schedule), 2 * (ranks - 1), "{algorithm} on {ranks} ranks");
        }
    }
}

#[test]
fn no_rank_of_a_pipelined_broadcast_sends_more_than_the_vector() {
    for ranks in 1..40 {
        for algorithm in [Ring, DoubleBinaryTree] {
            for schedule in plans(Broadcast, algorithm, &Topology::one_host(ranks)) {
                assert!(chunks_sent(&schedule) <= schedule.buffers.chunks, "{algorithm} on {ranks} ranks");
            }
        }
    }
}

#[test]
fn brucks_all_to_all_sends_one_message_a_step() {
    assert!(plans(AllToAll, Bruck, &Topology::one_host(13)).all(|schedule| schedule.sends.len() == 4));
}

#[test]
fn two_levels_spread_the_network_traffic_over_each_hosts_ranks() {
    let topology = Topology::new((0..12).map(|rank| rank % 3));
    for (rank, schedule) in plans(AllReduce, TwoLevel, &topology).enumerate() {
        let remote = schedule.sends.iter().filter(|(send, _)| send.to.peer % 3 != rank % 3);
        // Twice two thirds of a stripe, which is a quarter of twelve chunks.
        assert_eq!(remote.map(|(send, _)| send.from.chunks.len()).sum::<usize>(), 4);
    }
}

#[test]
fn logarithmic_algorithms_plan_few_steps_on_huge_groups() {
    let topology = Topology::new((0..131_000).map(|rank| rank / 8));
    for &collective in Collective::ALL.iter().filter(|&&collective| collective != AllToAll) {
        let problem = Problem { root: 777, ..Problem::new(collective, &topology) };
        // Bcube is as good as the largest prime factor, here 131.
        for algorithm in problem.algorithms().filter(|slow| ![Ring, Direct, Pairwise, Bcube].contains(slow)) {
            for rank in [0, 777, 65_536, 130_999] {
                let schedule = problem.plan(algorithm, rank);
                assert!(
                    schedule.sends.len() + schedule.writes.len() <= 8 * 17,
                    "{collective} by {algorithm}"
                );
            }
        }
    }
}

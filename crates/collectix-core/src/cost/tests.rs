use std::sync::Arc;

use super::fabric::{Fabric, Traffic};
use super::*;
use crate::algorithm::Algorithm::*;
use crate::algorithm::Collective::{self, *};
use crate::network::Network;
use crate::plan::Arithmetic;
use crate::topology::{Location, Topology};

const MIB: usize = 1 << 20;

fn cluster(hosts: usize, ranks_each: usize) -> Topology {
    Topology::new((0..hosts * ranks_each).map(|rank| rank / ranks_each))
}

#[test]
fn short_vectors_get_few_steps_and_long_ones_few_bytes() {
    let expected = [
        (AllReduce, RecursiveDoubling, Ring),
        (Reduce, BinomialTree, Ring),
        (Broadcast, BinomialTree, Ring),
        (AllGather, RecursiveDoubling, Ring),
        (Gather, BinomialTree, Direct),
        (Scatter, BinomialTree, Direct),
        (ReduceScatter, Bruck, Ring),
        (AllToAll, Bruck, Direct),
        (Scan, RecursiveDoubling, Ring),
        (Barrier, Dissemination, Dissemination),
    ];
    for topology in [cluster(1, 8), cluster(8, 1)] {
        for (collective, short, long) in expected {
            // Between machines, the second message of Bruck's wrapped runs costs more than a third peer.
            let short = if collective == ReduceScatter && !topology.is_one_machine() { Bcube } else { short };
            let problem = Problem::new(collective, &topology);
            assert_eq!([64, 256 * MIB].map(|bytes| choose(&problem, bytes)), [short, long], "{collective}");
        }
    }
}

#[test]
fn ranks_that_share_cores_keep_to_few_steps_for_longer() {
    let choice = |is_oversubscribed| {
        choose(&Problem::new(AllReduce, &cluster(1, 8).oversubscribed(is_oversubscribed)), 8 << 10)
    };
    assert_ne!(choice(false), RecursiveDoubling);
    assert_eq!(choice(true), RecursiveDoubling);
}

#[test]
fn two_ranks_all_reduce_in_one_exchange_unless_they_can_share_the_work_on_one_host() {
    let choices =
        |topology| [0, 16, MIB, 1024 * MIB].map(|bytes| choose(&Problem::new(AllReduce, &topology), bytes));
    assert_eq!(choices(cluster(2, 1)), [RecursiveDoubling; 4]);
    assert_eq!(
        choices(cluster(1, 2)),
        [RecursiveDoubling, RecursiveDoubling, HalvingDoubling, HalvingDoubling]
    );
}

#[test]
fn a_small_all_reduce_talks_to_few_peers() {
    let sizes = (1..70).chain([1000, 16_384]);
    for topology in sizes.flat_map(|size| [cluster(1, size), cluster(size, 1), cluster(size, 8)]) {
        let problem = Problem::new(AllReduce, &topology);
        let peers = problem.plan(choose(&problem, 16), 0).peers.len();
        assert!(peers <= 2 * topology.ranks().ilog2() as usize, "{peers} of {}", topology.ranks());
    }
}

#[test]
fn hosts_of_several_ranks_send_a_long_vector_through_their_interface_once() {
    let topology = cluster(16, 4);
    assert_eq!(choose(&Problem::new(AllReduce, &topology), 64 * MIB), Ring);
    assert_eq!(choose(&Problem::new(AllReduce, &cluster(3, 8)), 64 << 10), TwoLevel);
}

#[test]
fn ranks_that_share_an_interface_avoid_algorithms_that_crowd_it() {
    let over_tcp = |ranks_each: u64| {
        let locate = |rank| Location { memory: rank, ..Location::on(rank / ranks_each) };
        let topology = Topology::located((0..24).map(locate), None);
        choose(&Problem::new(AllGather, &topology), 256 << 10)
    };
    assert_eq!([1, 8].map(over_tcp), [Bruck, Ring]);
}

#[test]
fn a_file_changes_the_choice_between_machines_and_within_one() {
    let choice = |ranks_each: u64, file: Option<&str>| {
        let network = file.map(|text| Arc::new(text.parse().unwrap()));
        let topology = Topology::located((0..8).map(|rank| Location::on(rank / ranks_each)), network);
        choose(&Problem::new(AllReduce, &topology), 64 * MIB)
    };
    let slow_uplinks = Some("rack = { hosts = 4, oversubscription = 16 }\nhost.latency = '1 s'");
    assert_eq!([None, slow_uplinks].map(|file| choice(1, file)), [Ring, HalvingDoubling]);
    assert_eq!([None, slow_uplinks].map(|file| choice(8, file)), [Ring, Direct]);
}

/// In the simulator, the other algorithm takes 1.20 times as long on 128 hosts, and 1.25 times on 512.
#[test]
fn a_ring_across_racks_gives_way_to_halving_once_its_latency_outweighs_the_drift() {
    let network = Arc::new(Network::preset("gigabit").unwrap());
    let choice = |hosts| {
        let topology = Topology::located((0..hosts).map(Location::on), Some(network.clone()));
        choose(&Problem::new(AllReduce, &topology), 16 * MIB)
    };
    assert_eq!([128, 512].map(choice), [Ring, HalvingDoubling]);
}

#[test]
fn every_collective_has_a_choice_on_the_smallest_groups_that_have_a_file() {
    for (ranks, ranks_each) in (1..6).flat_map(|ranks| [(ranks, 1), (ranks, 2), (ranks, 8)]) {
        let locations = (0..ranks).map(|rank| Location::on(rank / ranks_each));
        let topology = Topology::located(locations, Some(Arc::default()));
        for &collective in Collective::ALL {
            let problem = Problem::new(collective, &topology);
            for chosen in [0, 64 * MIB].map(|bytes| choose(&problem, bytes)) {
                assert!(problem.algorithms().any(|algorithm| algorithm == chosen), "{collective}");
            }
        }
    }
}

#[test]
fn an_exchange_loads_the_fabric_as_its_messages_do_one_by_one() {
    for file in [
        "rack.hosts = 2",
        "rack = { hosts = 2, oversubscription = 9 }",
        "link = { hosts = [1, 3], bandwidth = '1 Gbit/s' }",
    ] {
        let locate = |rank: u64| Location { memory: rank * rank % 11, ..Location::on(rank * rank % 11 % 5) };
        let topology = Topology::located((0..20).map(locate), Some(Arc::new(file.parse().unwrap())));
        let (fabric, mut ranks) = (Fabric::new(&topology), Vec::from_iter(2..19));
        let (mut together, mut singly) = (Traffic::new(&fabric), Traffic::new(&fabric));
        let pairs = ranks.iter().flat_map(|&from| ranks.iter().map(move |&to| (from, to)));
        let latency = pairs
            .filter(|(from, to)| from != to)
            .map(|(from, to)| singly.send(from, to).latency)
            .fold(0.0, f64::max);
        assert_eq!(together.exchange(&mut ranks), latency);
        let figures = |traffic: Traffic| [0.0, 1e3, 1e6].map(|bytes| traffic.load().time(bytes));
        assert_eq!(figures(together), figures(singly), "{file}");
    }
}

#[test]
fn a_long_chain_gives_way_to_the_double_tree() {
    assert_eq!(choose(&Problem::new(Broadcast, &cluster(100, 1)), 4 * MIB), DoubleBinaryTree);
}

#[test]
fn wide_partial_results_are_kept_off_the_wire() {
    let topology = cluster(8, 1);
    let arithmetic = Arithmetic { widened: true, premultiplied: false, compressed: false };
    assert_eq!(choose(&Problem { arithmetic, ..Problem::new(AllReduce, &topology) }, 64 * MIB), Direct);
}

#[test]
fn extreme_problems_get_an_algorithm_that_can_run_them() {
    let arithmetic = Arithmetic { widened: true, premultiplied: true, compressed: false };
    for topology in [cluster(1, 1), cluster(1, 3), cluster(131_071, 1), cluster(16_384, 8)] {
        for (&collective, strict) in Collective::ALL.iter().flat_map(|each| [(each, false), (each, true)]) {
            let plain = Problem::new(collective, &topology);
            let problem = Problem { arithmetic, uneven: strict, reproducible: strict, ..plain };
            for choice in [0, 1, usize::MAX].map(|bytes| choose(&problem, bytes)) {
                assert!(problem.algorithms().any(|algorithm| algorithm == choice));
            }
        }
    }
}

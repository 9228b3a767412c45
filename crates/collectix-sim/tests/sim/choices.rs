//! The cost model's choice, against every algorithm. `benches/choices.py` makes the whole sweep.

use collectix::{Algorithm, ReduceOp::Sum};
use collectix_core::algorithm::{Collective, Problem};
use collectix_core::topology::Topology;
use collectix_sim::{Blank, ErrorKind, Simulation};

use super::*;

const SMALL_RACKS: &str =
    "ranks_per_host = 4\nnetwork.bandwidth = '12.5 Gbit/s'\nrack = { hosts = 4, oversubscription = '2:1' }";

fn assert_near_the_best(network: &Network, ranks: usize, bytes: usize) {
    let simulation = Simulation::new(ranks).network(network.clone().warm()).timing_only();
    let all_reduce = |simulation: &Simulation, algorithm: Option<Algorithm>| {
        let report = simulation.run(async |group| {
            let group = algorithm.map_or_else(|| group.clone(), |algorithm| group.with_algorithm(algorithm));
            group.all_reduce(Blank::<f32>::new(bytes / 4), Sum).await.unwrap();
            group
        });
        report.map(|report| report.elapsed()).map_err(|error| error.kind())
    };
    let auto = all_reduce(&simulation, None).unwrap();
    let hurried = simulation.time_limit(auto.div_f64(1.1));
    for algorithm in Problem::new(Collective::AllReduce, &Topology::one_host(2)).algorithms() {
        let outcome = all_reduce(&hurried, Some(algorithm));
        assert_eq!(
            outcome,
            Err(ErrorKind::TimeLimit),
            "{ranks} ranks, {bytes} bytes: {algorithm} beats {auto:?}"
        );
    }
}

#[test]
fn no_algorithm_beats_the_choice_by_a_tenth() {
    let presets = Network::PRESETS.iter().map(|name| Network::preset(name).unwrap());
    for network in presets.chain([SMALL_RACKS.parse().unwrap()]) {
        for (ranks, bytes) in
            [8, 16, 24].into_iter().flat_map(|ranks| [1, 16, 256, 4096].map(|it| (ranks, it << 10)))
        {
            assert_near_the_best(&network, ranks, bytes);
        }
    }
}

#[test]
fn a_long_vector_on_shared_interfaces_and_uplinks_gets_the_best_algorithm() {
    assert_near_the_best(&SMALL_RACKS.parse().unwrap(), 64, 8 << 20);
}

//! Symmetric memory, in many interleavings.

#[path = "../../../collectix/tests/litmus/mod.rs"]
mod litmus;

use collectix::{Compare, ErrorKind};
use collectix_sim::{Fault, Simulation};

use super::*;

#[test]
fn the_ordering_model_holds_whatever_the_seed() {
    for seed in 0..100 {
        let network =
            format!("ranks_per_host = {}\n[network]\njitter = '40 us'", seed % 3 + 1).parse().unwrap();
        let report =
            Simulation::new(3).seed(seed).network(network).run(async |group| litmus::all(&group, 4).await);
        report.unwrap().into_results().into_iter().for_each(|rank| rank.unwrap().unwrap());
    }
}

#[test]
fn every_waiter_names_a_rank_that_has_crashed() {
    let report = Simulation::new(20).fault(Fault::crash(13).at(SECOND)).run(async |group| {
        let flags = group.symmetric("flags", 1).await.unwrap();
        let error = flags.wait_until(0, Compare::Equal(1)).await.unwrap_err();
        assert!(collectix_sim::now() < 2 * SECOND);
        (error.kind(), error.ranks().to_vec())
    });
    assert_eq!(
        report.unwrap().into_results().into_iter().flatten().collect::<Vec<_>>(),
        vec![(ErrorKind::PeerLost, vec![13]); 19]
    );
}

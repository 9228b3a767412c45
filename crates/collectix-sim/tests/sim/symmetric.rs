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

#[test]
fn a_wait_that_is_dropped_never_times_out() {
    let report = Simulation::new(2).timeout(SECOND).run(async |group| {
        let flags = group.symmetric("flags", 1).await?;
        drop(flags.wait_until(0, Compare::Equal(1)));
        collectix_sim::compute(3 * SECOND).await;
        group.barrier().await
    });
    report.unwrap().into_results().into_iter().for_each(|rank| rank.unwrap().unwrap());
}

#[test]
fn a_rank_serves_before_it_has_collected_its_buffer() {
    let report = Simulation::new(2).network(plain_network(1, "")).timeout(SECOND).run(async |group| {
        let allocation = group.symmetric::<u32>("counter", 1);
        if group.rank() == 1 {
            group.barrier().await?;
            return allocation.await?.to_vec();
        }
        let counter = allocation.await?;
        counter.fetch_add(5, 1, 0).await?;
        group.barrier().await?;
        counter.to_vec()
    });
    let results = report.unwrap().into_results().into_iter().map(|rank| rank.unwrap().unwrap());
    assert!(results.eq([[0], [5]]));
}

#[test]
fn a_put_s_time_does_not_run_while_those_before_it_move() {
    let network = "ranks_per_host = 1\nnetwork.bandwidth = '10 MByte/s'".parse().unwrap();
    let report = Simulation::new(2).network(network).timeout(SECOND).run(async |group| {
        let buffer = group.symmetric::<u8>("inbox", MEGABYTE).await?;
        let peer = 1 - group.rank();
        let _puts = Vec::from_iter((1..=30).map(|byte| buffer.put(vec![byte; MEGABYTE], peer, 0)));
        buffer.quiet().await?;
        group.barrier().await?;
        buffer.to_vec()
    });
    for result in report.unwrap().into_results() {
        assert!(result.unwrap().unwrap() == [30; MEGABYTE]);
    }
}

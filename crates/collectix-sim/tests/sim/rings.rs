//! Ranks that are shuffled over racks get a ring in another order, which changes times and no result.

use collectix::ReduceOp::{self, Sum};
use collectix::{Algorithm, ErrorKind, Group};
use collectix_sim::{Blank, Fault, Simulation, compute};

use super::*;

const SHUFFLED: [usize; 8] = [0, 1, 1, 0, 1, 0, 0, 1];

/// A rank on each host, in two racks whose uplinks have a quarter of an interface's bandwidth.
fn in_racks(racks: [usize; 8]) -> Simulation {
    let nodes =
        racks.iter().zip(0..).map(|(rack, host)| format!("[[node]]\nname = 'n{host}'\nrack = {rack}\n"));
    let text =
        format!("version = 2\npreset = 'gigabit'\nrack.oversubscription = 16\n{}", String::from_iter(nodes));
    Simulation::new(8).network(text.parse::<Network>().unwrap().warm())
}

/// Every collective that has a ring, against results worked out from the ranks alone.
async fn check_rings(group: &Group) {
    let (me, size, ring) = (group.rank(), group.size(), group.with_algorithm(Algorithm::Ring));
    let (own, total) = (1_usize << me, (1 << size) - 1);
    let parts = || Vec::from_iter((1..=size).map(|part| part * own));
    assert_eq!(ring.all_gather([me]).await.unwrap(), Vec::from_iter(0..size));
    assert_eq!(ring.reduce_scatter(parts(), Sum).await.unwrap(), [(me + 1) * total]);
    assert_eq!(ring.scan([own], Sum).await.unwrap(), [2 * own - 1]);
    for group in [group, &ring] {
        assert!(
            group.all_reduce(parts(), Sum).await.unwrap().into_iter().eq((1..=size).map(|part| part * total))
        );
        assert_eq!(group.broadcast([me], 1).await.unwrap(), [1]);
        let reduced = group.reduce([own], Sum, 2).await.unwrap();
        assert!(me != 2 || reduced == [total]);
    }
}

#[test]
fn results_keep_their_places_in_subgroups_and_after_shrinking_and_growing() {
    let restart = Fault::crash(2).at(SECOND).lasting(2 * SECOND);
    let report = in_racks(SHUFFLED).fault(restart).run(async |mut group| {
        if !group.is_newcomer() {
            check_rings(&group).await;
            check_rings(&group.split(usize::from(group.rank() < 3), 8 - group.rank()).await.unwrap()).await;
            compute(2 * SECOND).await;
            group = group.shrink().await.unwrap();
            check_rings(&group).await;
            group = group.grow_to(8..).await.unwrap();
        }
        check_rings(&group).await;
        group.size()
    });
    assert_eq!(report.unwrap().results(), [Some(8); 8]);
}

#[test]
fn shuffled_ranks_are_as_quick_as_sorted_ones() {
    for algorithm in [None, Some(Algorithm::Ring)] {
        let time = |racks| {
            let report = in_racks(racks).timing_only().run(async |group| {
                let group =
                    algorithm.map_or_else(|| group.clone(), |algorithm| group.with_algorithm(algorithm));
                group.all_reduce(Blank::<u8>::new(4 * MEGABYTE), Sum).await.unwrap();
            });
            report.unwrap().elapsed()
        };
        assert_near(time(SHUFFLED), time([0, 0, 0, 0, 1, 1, 1, 1]));
    }
}

#[test]
fn the_reproducible_mode_reduces_in_the_order_of_the_ranks() {
    let report = in_racks(SHUFFLED).run(async |group| {
        let append = ReduceOp::custom("append", &|left: u64, right: u64| {
            left * 10_u64.pow(right.ilog10() + 1) + right
        });
        group.reproducible().all_reduce([group.rank() as u64 + 1], append).await.unwrap()
    });
    assert_eq!(report.unwrap().results(), [Some([12_345_678]); 8]);
}

#[test]
fn one_rank_in_the_reproducible_mode_is_a_mismatch() {
    let report = in_racks(SHUFFLED).run(async |group| {
        let group = group.with_algorithm(Algorithm::RecursiveDoubling);
        let group = if group.rank() == 3 { group.reproducible() } else { group };
        group.all_reduce([1], Sum).await.unwrap_err()
    });
    for (_, error) in report.unwrap().survivors() {
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains("in reproducible mode"),
            "{error}"
        );
    }
}

//! What the real connection logic makes of refused, crossed and broken connections.

use collectix::{ErrorKind, Group, Result};
use collectix_sim::{Fault, Report, Simulation, compute};

use super::*;

/// Ranks 1 and 2 are siblings in the tree of start-up, so they have no connection until they exchange this.
async fn exchange(group: &Group) -> Result<Vec<u8>> {
    let peer = 3 - group.rank();
    let sent = group.send(vec![group.rank() as u8; MEGABYTE], peer, 0);
    let received = group.recv(vec![0; MEGABYTE], peer, 0).await;
    sent.await.and(received)
}

/// Each rank's outcome is whether it got the right bytes, or the kind of its error and the ranks named.
fn run(simulation: Simulation) -> Report<Result<bool, (ErrorKind, Vec<usize>)>> {
    let report = simulation.run(async |group| {
        let outcome = match group.rank() {
            0 => Ok(true),
            rank => exchange(&group).await.map(|bytes| bytes == vec![3 - rank as u8; MEGABYTE]),
        };
        compute(10 * SECOND).await;
        outcome.map_err(|error| (error.kind(), error.ranks().to_vec()))
    });
    report.unwrap()
}

#[test]
fn ranks_that_dial_each_other_at_once_get_one_connection() {
    let report = run(Simulation::new(3));
    assert_eq!(report.results(), [Some(Ok(true)), Some(Ok(true)), Some(Ok(true))]);
    assert_eq!(report.connection_stats().crossed, 1);
}

#[test]
fn a_dial_to_a_crashed_rank_is_refused_and_names_it() {
    let report = run(Simulation::new(3).fault(Fault::crash(2)));
    assert_eq!(report.results()[1], Some(Err((ErrorKind::PeerLost, vec![2]))));
    assert_eq!(report.connection_stats().refused, 1);
}

#[test]
fn handshakes_that_are_reset_are_dialled_again_until_one_succeeds() {
    for seed in 0..10 {
        let report = run(Simulation::new(3).seed(seed).fault(Fault::reset_handshakes(1).lasting(SECOND)));
        assert_eq!(report.results(), [Some(Ok(true)), Some(Ok(true)), Some(Ok(true))]);
        assert!(report.connection_stats().reset_handshakes >= 10);
    }
}

#[test]
fn a_broken_data_connection_fails_both_ends_and_names_one_of_them() {
    for seed in 0..10 {
        let fault = Fault::break_data_connection(1, 2).at(500 * MICROSECOND);
        let report = run(Simulation::new(3).seed(seed).network(plain_network(1, "")).fault(fault));
        for outcome in &report.results()[1..] {
            assert!(
                matches!(outcome, Some(Err((ErrorKind::PeerLost, ranks))) if ranks == &[1] || ranks == &[2]),
                "{outcome:?}"
            );
        }
    }
}

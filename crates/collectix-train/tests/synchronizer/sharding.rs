//! Who updates which weights.

use collectix_train::Options;

use crate::on_ranks;
use crate::toy::{LENGTHS, Toy};

/// Checks that the ranks have optimiser state for every weight exactly once.
#[track_caller]
pub fn assert_partition<'a>(ranks: impl IntoIterator<Item = &'a Toy>) {
    let mut owners = LENGTHS.map(|len| vec![0; len]);
    for piece in ranks.into_iter().flat_map(|toy| toy.velocities.keys()) {
        owners[piece.parameter()][piece.range()].iter_mut().for_each(|owners| *owners += 1);
    }
    assert!(owners.iter().flatten().all(|&owners| owners == 1), "{owners:?}");
}

#[test]
fn optimiser_state_falls_with_the_number_of_ranks() {
    const BUCKETS: usize = 3;
    let weights: usize = LENGTHS.iter().sum();
    for ranks in [1, 2, 3, 7, 64] {
        let toys = on_ranks(ranks, async |group| {
            let mut toy = Toy::start(&group, Options::new().sharded(true), 0.5).await.unwrap();
            toy.step(&[group.rank()]).await.unwrap();
            toy
        });
        assert_partition(&toys);
        for toy in toys {
            let state: usize = toy.velocities.values().map(Vec::len).sum();
            assert!(state <= weights / ranks + BUCKETS, "one of {ranks} ranks has state for {state} weights");
        }
    }
}

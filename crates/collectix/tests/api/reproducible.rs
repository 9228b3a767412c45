//! In reproducible mode the bits follow from one documented tree, whatever else changes.

use collectix::ReduceOp::Sum;
use collectix::{Algorithm, Builder, ErrorKind};

use crate::cluster::{TIMEOUT, finish, on_every_link};
use crate::reference::{Random, assert_error, tile};

const PERIOD: usize = 1009;

fn data(rank: usize, len: usize) -> Vec<f32> {
    tile(&Random::seeded(rank).floats(PERIOD), len)
}

fn sum_of_six(len: usize) -> Vec<f32> {
    let [a, b, c, d, e, f] = std::array::from_fn(|rank| data(rank, PERIOD));
    let sum = |at: usize| ((a[at] + b[at]) + (c[at] + d[at])) + (e[at] + f[at]);
    tile(&(0..PERIOD).map(sum).collect::<Vec<_>>(), len)
}

#[test]
fn one_buffer_and_two_halves_give_the_same_bits_at_any_length_on_any_link() {
    on_every_link(6, |group| {
        let group = group.reproducible();
        for len in [1, 5, 1001, 40_000, 300_001] {
            let own = data(group.rank(), len);
            let halves = vec![own[..len / 2].to_vec(), own[len / 2..].to_vec()];
            let apart = finish(halves.iter().map(|half| group.all_reduce(half.clone(), Sum)));
            let coalesced = group.all_reduce_coalesced(halves, Sum).wait().unwrap();
            let whole = group.all_reduce(own, Sum).wait().unwrap();
            assert!(
                [whole, apart.concat(), coalesced.concat()].iter().all(|sum| *sum == sum_of_six(len)),
                "{len}"
            );
        }
    });
}

#[test]
fn reduce_and_reduce_scatter_give_the_bits_of_all_reduce() {
    on_every_link(6, |group| {
        let (group, me) = (group.reproducible(), group.rank());
        for part in [3, 30_001] {
            let (own, expected) = (data(me, 6 * part), sum_of_six(6 * part));
            assert!(group.reduce_scatter(own.clone(), Sum).wait().unwrap() == expected[me * part..][..part]);
            assert!(group.reduce(own, Sum, 3).wait().unwrap() == expected || me != 3);
        }
    });
}

#[test]
fn a_forced_algorithm_gives_the_same_bits_or_is_refused() {
    use Algorithm::*;
    let groups = Builder::new().timeout(TIMEOUT).reproducible(true).local(6).unwrap();
    for &algorithm in Algorithm::ALL {
        let works = groups
            .iter()
            .map(|group| group.with_algorithm(algorithm).all_reduce(data(group.rank(), 5000), Sum));
        if matches!(algorithm, RecursiveDoubling | HalvingDoubling | BinomialTree) {
            assert!(finish(works).iter().all(|sum| *sum == sum_of_six(5000)), "{algorithm}");
        } else {
            works.for_each(|work| {
                assert_error(&work.wait().unwrap_err(), ErrorKind::InvalidArgument, &["reproducibly"])
            });
        }
    }
}

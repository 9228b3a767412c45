//! Random calls of every collective against the sequential reference.

use std::time::Duration;

use collectix::{Algorithm, DType, ErrorKind, Group, ReduceOp, Transport};
use collectix_core::algorithm::Collective::{self, *};

use crate::cluster::{Link, SHM, finish, in_processes, on_every_link, with_every_link};
use crate::reference::{Case, Form, OPERATORS, Random, accepts, algorithms};

/// In bytes: around a segment.
const SHORT: &[usize] = &[100, 4 << 10, 32 << 10, 70_000];
/// Around a round on one host, a round on several, and the credit window.
const LONG: &[usize] = &[512 << 10, 1_300_000, 4 << 20, 9 << 20];

/// Draws all that is not given. `bytes` is that of the whole, give or take an element.
fn draw(random: &mut Random, collective: Collective, size: usize, bytes: usize) -> Case {
    let (dtype, op) = loop {
        let (dtype, op) = (random.pick(DType::ALL), random.pick(&OPERATORS));
        if accepts(dtype, op) {
            break (dtype, op);
        }
    };
    let total = (bytes / dtype.size() + random.below(3)).saturating_sub(1);
    let has_parts = matches!(collective, AllGather | Gather | Scatter | ReduceScatter | AllToAll);
    let uneven = has_parts && random.below(2) == 1;
    let mut lengths = vec![total.div_ceil(size); size];
    if uneven || !has_parts {
        // Cuts often meet, which leaves parts empty.
        let mut cuts: Vec<_> = (1..size).map(|_| random.below(5) * total / 4).chain([0, total]).collect();
        cuts.sort_unstable();
        lengths = cuts.windows(2).map(|cut| cut[1] - cut[0]).collect();
    }
    let form = random.pick(&[Form::Allocating, Form::Filling, Form::Blocking]);
    let (root, seed) = (random.below(size), random.bits());
    Case { collective, algorithm: None, dtype, op, root, lengths, uneven, form, seed }
}

/// Asserts that the call is right if it is documented to run, and is refused if not.
fn check(case: &Case, group: &Group) {
    let suits = |algorithm| {
        algorithms(case.collective).contains(&algorithm)
            && (case.collective, algorithm, case.uneven) != (AllToAll, Algorithm::Bruck, true)
    };
    let must_run = case.algorithm.is_none_or(suits) && accepts(case.dtype, case.op);
    match case.check(group) {
        Ok(()) => assert!(must_run, "{case:?} was not refused"),
        Err(error) => {
            assert!(!must_run && error.kind() == ErrorKind::InvalidArgument, "{error}\nin {case:?}")
        }
    }
}

/// Tries every algorithm, and the cost model's choice, on every collective.
fn sweep(group: &Group, stream: usize, mut draw: impl FnMut(&mut Random, Collective) -> Case) {
    let mut random = Random::seeded(stream * 100 + group.size());
    for &collective in Collective::ALL {
        for algorithm in algorithms(collective).iter().copied().map(Some).chain([None]) {
            check(&Case { algorithm, ..draw(&mut random, collective) }, group);
        }
    }
}

fn sweep_sizes(group: &Group, stream: usize, sizes: &[usize]) {
    sweep(group, stream, |random, collective| {
        let bytes = random.pick(sizes);
        draw(random, collective, group.size(), bytes)
    });
}

#[test]
fn every_algorithm_is_right_on_any_number_of_ranks() {
    for link in Link::ALL {
        for size in 1..=8 {
            link.run(size, |group| sweep_sizes(&group, link as usize, SHORT));
        }
    }
}

#[test]
fn every_algorithm_is_right_across_rounds_and_the_credit_window() {
    for (link, size) in [(Link::Local, 3), (Link::Shm, 2), (Link::Tcp, 3), (Link::Mixed, 4)] {
        link.run(size, |group| sweep_sizes(&group, link as usize, LONG));
    }
}

#[test]
fn every_algorithm_is_right_on_shared_buffers() {
    let sweep_shared = |group: Group| {
        sweep(&group, 12, |random, collective| {
            let bytes = random.pick(&[200_000, 700_000, 1_300_000]);
            Case { form: Form::Shared, ..draw(random, collective, group.size(), bytes) }
        })
    };
    in_processes(2, SHM, sweep_shared);
    for (link, size) in [(Link::Local, 3), (Link::Shm, 4), (Link::Mixed, 5)] {
        link.run(size, sweep_shared);
    }
}

#[test]
fn outputs_that_are_too_long_for_the_cache_are_right() {
    Link::Shm.run(2, |group| {
        let mut random = Random::seeded(0);
        for (collective, dtype) in [(AllGather, DType::U64), (AllToAll, DType::F64), (Broadcast, DType::I128)]
        {
            let lengths = vec![(5 << 20) / dtype.size() + 1; 2];
            let case = draw(&mut random, collective, 2, 0);
            check(&Case { dtype, op: ReduceOp::Sum, lengths, uneven: false, ..case }, &group);
        }
    });
}

#[test]
fn every_algorithm_is_right_across_processes() {
    for (transport, size) in [(SHM, 3), (Transport::Tcp, 4)] {
        in_processes(size, transport, |group| {
            sweep_sizes(&group, 10, SHORT);
            sweep_sizes(&group, 11, &LONG[..2]);
        });
    }
}

#[test]
fn no_elements_one_element_and_fewer_than_ranks_succeed() {
    on_every_link(5, |group| {
        for count in [0, 1, 3] {
            sweep(&group, count, |random, collective| {
                let case = draw(random, collective, 5, 0);
                let lengths = match collective {
                    AllGather | Gather | Scatter | ReduceScatter | AllToAll if !case.uneven => vec![count; 5],
                    _ => (0..5).map(|rank| usize::from((rank + case.root) % 5 < count)).collect(),
                };
                Case { lengths, ..case }
            });
        }
    });
}

#[test]
fn every_type_and_operator_is_right_or_refused_in_every_reduction() {
    on_every_link(3, |group| {
        let mut random = Random::seeded(0);
        for &collective in Collective::ALL.iter().filter(|collective| collective.reduces()) {
            for (&dtype, op) in DType::ALL.iter().flat_map(|dtype| OPERATORS.map(|op| (dtype, op))) {
                let algorithm = Some(random.pick(algorithms(collective)));
                check(&Case { dtype, op, algorithm, ..draw(&mut random, collective, 3, 150) }, &group);
            }
        }
    });
}

#[test]
fn any_rank_can_be_the_root() {
    Link::Mixed.run(6, |group| {
        for root in 0..6 {
            sweep(&group, root, |random, collective| Case { root, ..draw(random, collective, 6, 300) });
        }
    });
}

#[test]
fn exactly_the_documented_algorithms_run_each_collective() {
    Link::Local.run(3, |group| {
        let mut random = Random::seeded(0);
        for &algorithm in Algorithm::ALL {
            assert!(Collective::ALL.iter().any(|&collective| algorithms(collective).contains(&algorithm)));
            for &collective in Collective::ALL {
                let case = Case { algorithm: Some(algorithm), ..draw(&mut random, collective, 3, 100) };
                check(&Case { lengths: vec![7; 3], uneven: false, ..case }, &group);
            }
        }
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_entered() {
    with_every_link(5, |groups| {
        for (&algorithm, last) in
            algorithms(Barrier).iter().flat_map(|algorithm| [(algorithm, 0), (algorithm, 3)])
        {
            let enter = |rank: usize| groups[rank].with_algorithm(algorithm).barrier();
            let early: Vec<_> = (0..5).filter(|&rank| rank != last).map(enter).collect();
            assert!(early.iter().all(|work| !work.wait_timeout(Duration::from_millis(5))), "{algorithm}");
            finish(early.into_iter().chain([enter(last)]));
        }
    });
}

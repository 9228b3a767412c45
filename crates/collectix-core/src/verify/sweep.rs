//! Verifies every algorithm of every collective over many rank counts, roots, operators and layouts.

use std::sync::Arc;

use thiserror::Error;

use super::{Flaw, plan_all, prove};
use crate::algorithm::{Algorithm, Collective, Problem};
use crate::plan::Arithmetic;
use crate::topology::{Location, Topology};

/// A set of rank counts to verify.
#[derive(Clone, Debug)]
pub struct Sweep {
    rank_counts: Vec<usize>,
}

/// How far a sweep has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The rank count that has just been proved.
    pub ranks: usize,
    /// The work done, in units that take roughly equal time.
    pub done: u64,
    /// The work in all.
    pub total: u64,
}

/// What a sweep proved of one algorithm for one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    /// The collective.
    pub collective: Collective,
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Whether these are the algorithm's plans for a call with a codec.
    pub is_compressed: bool,
    /// The combinations of rank count, root, arithmetic and layout.
    pub cases: u64,
    /// The steps of all ranks in all those cases.
    pub steps: u64,
}

/// The case that stopped a sweep.
#[derive(Clone, Debug, Error)]
#[error("{collective} by {algorithm} on {ranks} ranks ({setting}): {flaw}")]
pub struct Counterexample {
    /// The collective.
    pub collective: Collective,
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The number of ranks.
    pub ranks: usize,
    /// The rest of the problem, in words.
    pub setting: String,
    /// What is wrong.
    pub flaw: Flaw,
}

impl Sweep {
    /// One to 64 ranks, and larger counts that are prime, next to a power of two or rich in factors.
    pub fn full() -> Self {
        Self::over((1..=64).chain([97, 127, 128, 129, 210, 255]))
    }

    /// The given rank counts. Zero is skipped, as no group is empty.
    pub fn over(rank_counts: impl IntoIterator<Item = usize>) -> Self {
        Self { rank_counts: rank_counts.into_iter().filter(|&ranks| ranks > 0).collect() }
    }

    /// Proves every case, reporting after each rank count, and stops at the first flaw.
    pub fn run(&self, mut report: impl FnMut(Progress)) -> Result<Vec<Tally>, Counterexample> {
        let work = |ranks: usize| ranks as u64 * (ranks as u64 + 64);
        let (mut done, total) = (0, self.rank_counts.iter().copied().map(work).sum());
        let mut tallies = blank_tallies();
        for &ranks in &self.rank_counts {
            let layouts = layouts(ranks);
            for tally in &mut tallies {
                // The other algorithms see no more of a topology than its number of ranks and the order of its ring.
                let follows_ring =
                    Problem::new(tally.collective, &layouts[0].1).follows_ring(tally.algorithm);
                let relevant = match tally.algorithm {
                    Algorithm::TwoLevel => layouts.len(),
                    _ => 1 + usize::from(follows_ring),
                };
                for (layout, topology) in &layouts[..relevant] {
                    for problem in problems(tally, topology) {
                        tally.add(&problem, layout)?;
                    }
                }
            }
            done += work(ranks);
            report(Progress { ranks, done, total });
        }
        Ok(tallies)
    }
}

impl Tally {
    fn add(&mut self, problem: &Problem, layout: &str) -> Result<(), Counterexample> {
        let Self { collective, algorithm, .. } = *self;
        let schedules = plan_all(problem, algorithm);
        prove(problem, &schedules).map_err(|flaw| {
            let setting = format!("{layout}, root {}, {:?}", problem.root, problem.arithmetic);
            Counterexample { collective, algorithm, ranks: schedules.len(), setting, flaw }
        })?;
        self.cases += 1;
        self.steps += schedules.iter().map(|rank| (rank.sends.len() + rank.writes.len()) as u64).sum::<u64>();
        Ok(())
    }
}

fn blank_tallies() -> Vec<Tally> {
    let topology = Topology::one_host(1);
    let tallies = |(collective, is_compressed)| {
        let arithmetic = Arithmetic { compressed: is_compressed, ..Arithmetic::default() };
        let algorithms = Problem { arithmetic, ..Problem::new(collective, &topology) }.algorithms();
        algorithms.map(move |algorithm| Tally { collective, algorithm, is_compressed, cases: 0, steps: 0 })
    };
    let exact = Collective::ALL.iter().map(|&collective| (collective, false));
    exact
        .chain([(Collective::AllReduce, true), (Collective::ReduceScatter, true)])
        .flat_map(tallies)
        .collect()
}

fn layouts(ranks: usize) -> [(&'static str, Topology); 7] {
    let by = |host: fn(usize) -> usize| Topology::new((0..ranks).map(host));
    [
        ("one host", by(|_| 0)),
        ("shuffled over racks", shuffled_over_racks(ranks)),
        ("a host for each rank", by(|rank| rank)),
        ("hosts of four", by(|rank| rank / 4)),
        ("dealt out to three hosts", by(|rank| rank % 3)),
        ("ever larger hosts", by(|rank| (rank + 4).ilog2() as usize)),
        ("scattered over uneven hosts", by(|rank| rank * rank % 7)),
    ]
}

/// Hosts of up to two ranks, in racks of three. The ring is out of rank order, and avoids a slow link.
fn shuffled_over_racks(ranks: usize) -> Topology {
    let network =
        "rack.hosts = 3\nlink.hosts = [0, 1]\nlink.latency = '1 s'".parse().expect("it is well formed");
    let locate = |rank: usize| {
        let node = (rank % 2 * ranks.div_ceil(2) + rank / 2 * 2 / 3) as u64;
        Location { node: Some(node as u32), ..Location::on(node) }
    };
    Topology::located((0..ranks).map(locate), Some(Arc::new(network)))
}

/// Each root and arithmetic worth trying. `uneven` and `reproducible` only add to what must be proved, so they are on
/// wherever the algorithm admits them. But only a call that is not reproducible follows a reordered ring, so there both
/// are tried.
fn problems<'a>(tally: &Tally, topology: &'a Topology) -> Vec<Problem<'a>> {
    let Tally { collective, algorithm, is_compressed: compressed, .. } = *tally;
    let admits = |problem: Problem| problem.algorithms().any(|able| able == algorithm);
    let arithmetic = Arithmetic { compressed, ..Arithmetic::default() };
    let plain = Problem { arithmetic, ..Problem::new(collective, topology) };
    let uneven = admits(Problem { uneven: true, ..plain });
    let reproducible = !compressed && admits(Problem { reproducible: true, ..plain });

    let ranks = topology.ranks();
    let roots = match ranks {
        _ if !collective.is_rooted() => vec![0],
        ..=16 => (0..ranks).collect(),
        _ => vec![0, 1, ranks / 3, ranks / 2, ranks - 1],
    };
    let options: &[bool] = if collective.reduces() { &[false, true] } else { &[false] };
    let mut problems = Vec::new();
    for root in roots {
        for &widened in options {
            for &premultiplied in options {
                let arithmetic = Arithmetic { widened, premultiplied, compressed };
                problems.push(Problem { root, arithmetic, uneven, reproducible, ..plain });
            }
        }
    }
    if reproducible && collective.reduces() && topology.is_reordered() {
        problems
            .extend(problems.clone().into_iter().map(|problem| Problem { reproducible: false, ..problem }));
    }
    if collective == Collective::AllGather {
        problems.push(Problem { is_part_in_place: true, ..problems[0] });
    }
    problems
}

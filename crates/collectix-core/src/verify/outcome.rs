//! What each collective must leave behind, stated without reference to any algorithm.

use rustc_hash::{FxHashMap, FxHashSet};

use super::flaw::{Flaw, Position, Violation, require};
use super::machine::{FinalState, RankState};
use super::value::{Expression, Forest, Node};
use crate::algorithm::Collective::*;
use crate::algorithm::Problem;
use crate::plan::Place;

pub fn check(problem: &Problem, FinalState { forest, ranks }: FinalState) -> Result<(), Flaw> {
    let mut checker = OutcomeChecker {
        problem,
        ranks: &ranks,
        forest,
        counted: Default::default(),
        standard: Default::default(),
    };
    for (rank, state) in ranks.iter().enumerate() {
        for chunk in state.buffers.output.clone() {
            checker.result(rank, chunk).map_err(|violation| violation.at(rank, Position::Result(chunk)))?;
        }
    }
    Ok(())
}

struct OutcomeChecker<'a> {
    problem: &'a Problem<'a>,
    ranks: &'a [RankState],
    forest: Forest,
    /// Each tree that is known to hold ranks `0..n` exactly once, with that `n`.
    counted: FxHashSet<(Expression, usize)>,
    /// The reproducible mode's tree for each number of contributors.
    standard: FxHashMap<usize, Expression>,
}

impl OutcomeChecker<'_> {
    fn result(&mut self, rank: usize, chunk: usize) -> Result<(), Violation> {
        let (state, ranks) = (&self.ranks[rank], self.ranks.len());
        let value = state.read(Place::Output, chunk)?.finished()?;
        let origin = if self.problem.collective == AllToAll { rank } else { chunk };
        require(value.origin as usize == origin, Violation::WrongData)?;
        match self.problem.collective {
            Broadcast | Scatter => self.copy_of(value.tree, self.problem.root),
            AllGather | Gather => self.copy_of(value.tree, chunk),
            AllToAll => self.copy_of(value.tree, chunk - ranks),
            Reduce | ReduceScatter => self.reduction_of(value.tree, ranks),
            Scan => self.reduction_of(value.tree, rank + 1),
            ExclusiveScan => self.reduction_of(value.tree, rank),
            AllReduce => {
                self.reduction_of(value.tree, ranks)?;
                require(value == self.ranks[0].read(Place::Output, chunk)?, Violation::TreesDiffer)
            }
            Barrier => state
                .heard
                .iter()
                .position(|&heard| !heard)
                .map_or(Ok(()), |late| Err(Violation::LeavesEarly(late))),
        }
    }

    fn copy_of(&mut self, tree: Expression, source: usize) -> Result<(), Violation> {
        require(tree == self.forest.leaf(source, false), Violation::WrongData)
    }

    /// Checks that `tree` reduces the first `contributors` ranks.
    fn reduction_of(&mut self, tree: Expression, contributors: usize) -> Result<(), Violation> {
        if self.counted.insert((tree, contributors)) {
            self.count(tree, contributors)?;
        }
        require(
            !self.problem.reproducible || tree == self.standard_tree(contributors),
            Violation::NotReproducible,
        )
    }

    fn count(&self, tree: Expression, contributors: usize) -> Result<(), Violation> {
        let mut times = vec![0; self.ranks.len()];
        let allowed_roundings = match self.problem.collective {
            _ if !self.problem.arithmetic.compressed => 0,
            AllReduce => 2,
            _ => 1,
        };
        let mut pending = vec![(tree, 0)];
        while let Some((tree, roundings)) = pending.pop() {
            require(roundings <= allowed_roundings, Violation::RoundedTooOften(allowed_roundings))?;
            match self.forest.node(tree) {
                Node::Reduce(left, right) => pending.extend([(left, roundings), (right, roundings)]),
                Node::Rounded(tree) => pending.push((tree, roundings + 1)),
                Node::Leaf { rank, premultiplied } => {
                    require(premultiplied == self.problem.arithmetic.premultiplied, Violation::WrongScaling)?;
                    times[rank as usize] += 1;
                }
            }
        }
        match (0..times.len()).find(|&rank| times[rank] != u32::from(rank < contributors)) {
            Some(contributor) => Err(Violation::Miscounted { contributor, times: times[contributor] }),
            None => Ok(()),
        }
    }

    /// The tree that the reproducible mode promises. It depends on the number of contributors alone,
    /// so agreeing with it is agreeing with every other chunk, root, topology and algorithm.
    fn standard_tree(&mut self, contributors: usize) -> Expression {
        let Self { problem, forest, standard, .. } = self;
        *standard.entry(contributors).or_insert_with(|| {
            let leaf = |rank| forest.leaf(rank, problem.arithmetic.premultiplied);
            let mut level: Vec<Expression> = (0..contributors).map(leaf).collect();
            while level.len() > 1 {
                let paired = match problem.collective {
                    // Pairs form from the right, so the first is left over if the number is odd.
                    Scan | ExclusiveScan => level.len() % 2..level.len(),
                    // Pairs form from the left, and only enough to reach the next lower power of two.
                    _ => 0..2 * level.len() - level.len().next_power_of_two(),
                };
                let pairs = level[paired.clone()].chunks(2).map(|pair| forest.reduce(pair[0], pair[1]));
                let pairs: Vec<Expression> = pairs.collect();
                level.splice(paired, pairs);
            }
            level[0]
        })
    }
}

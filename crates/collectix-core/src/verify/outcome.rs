//! What each collective must leave behind, stated without reference to any algorithm.

use rustc_hash::{FxHashMap, FxHashSet};

use super::flaw::{Fault, Flaw, Position, require};
use super::machine::{Ending, Rank};
use super::value::{Forest, Node, Tree};
use crate::algorithm::Collective::*;
use crate::algorithm::Problem;
use crate::plan::Place;

pub fn check(problem: &Problem, Ending { forest, ranks }: Ending) -> Result<(), Flaw> {
    let mut judge =
        Judge { problem, ranks: &ranks, forest, counted: Default::default(), standard: Default::default() };
    for (rank, state) in ranks.iter().enumerate() {
        for chunk in state.buffers.output.clone() {
            judge.result(rank, chunk).map_err(|fault| fault.at(rank, Position::Result(chunk)))?;
        }
    }
    Ok(())
}

struct Judge<'a> {
    problem: &'a Problem<'a>,
    ranks: &'a [Rank],
    forest: Forest,
    /// Trees found to hold each of the first so many ranks exactly once.
    counted: FxHashSet<(Tree, usize)>,
    /// The reproducible mode's tree for each number of contributors.
    standard: FxHashMap<usize, Tree>,
}

impl Judge<'_> {
    fn result(&mut self, rank: usize, chunk: usize) -> Result<(), Fault> {
        let (state, ranks) = (&self.ranks[rank], self.ranks.len());
        let value = state.read(Place::Output, chunk)?.finished()?;
        let origin = if self.problem.collective == AllToAll { rank } else { chunk };
        require(value.origin as usize == origin, Fault::WrongData)?;
        match self.problem.collective {
            Broadcast | Scatter => self.copy_of(value.tree, self.problem.root),
            AllGather | Gather => self.copy_of(value.tree, chunk),
            AllToAll => self.copy_of(value.tree, chunk - ranks),
            Reduce | ReduceScatter => self.reduction_of(value.tree, ranks),
            Scan => self.reduction_of(value.tree, rank + 1),
            ExclusiveScan => self.reduction_of(value.tree, rank),
            AllReduce => {
                self.reduction_of(value.tree, ranks)?;
                require(value == self.ranks[0].read(Place::Output, chunk)?, Fault::TreesDiffer)
            }
            Barrier => state
                .heard
                .iter()
                .position(|&heard| !heard)
                .map_or(Ok(()), |late| Err(Fault::LeavesEarly(late))),
        }
    }

    fn copy_of(&mut self, tree: Tree, source: usize) -> Result<(), Fault> {
        require(tree == self.forest.leaf(source, false), Fault::WrongData)
    }

    /// Checks that `tree` reduces the first `contributors` ranks.
    fn reduction_of(&mut self, tree: Tree, contributors: usize) -> Result<(), Fault> {
        if self.counted.insert((tree, contributors)) {
            self.count(tree, contributors)?;
        }
        require(
            !self.problem.reproducible || tree == self.standard_tree(contributors),
            Fault::NotReproducible,
        )
    }

    fn count(&self, tree: Tree, contributors: usize) -> Result<(), Fault> {
        let mut times = vec![0; self.ranks.len()];
        let mut pending = vec![tree];
        while let Some(tree) = pending.pop() {
            match self.forest.node(tree) {
                Node::Reduce(left, right) => pending.extend([left, right]),
                Node::Leaf { rank, premultiplied } => {
                    require(premultiplied == self.problem.arithmetic.premultiplied, Fault::WrongScaling)?;
                    times[rank as usize] += 1;
                }
            }
        }
        match (0..times.len()).find(|&rank| times[rank] != u32::from(rank < contributors)) {
            Some(contributor) => Err(Fault::Miscounted { contributor, times: times[contributor] }),
            None => Ok(()),
        }
    }

    /// The tree that the reproducible mode promises. It depends on the number of contributors alone,
    /// so agreeing with it is agreeing with every other chunk, root, topology and algorithm.
    fn standard_tree(&mut self, contributors: usize) -> Tree {
        let Self { problem, forest, standard, .. } = self;
        *standard.entry(contributors).or_insert_with(|| {
            let leaf = |rank| forest.leaf(rank, problem.arithmetic.premultiplied);
            let mut level: Vec<Tree> = (0..contributors).map(leaf).collect();
            while level.len() > 1 {
                let paired = match problem.collective {
                    // From the right, so an odd one out is the first.
                    Scan | ExclusiveScan => level.len() % 2..level.len(),
                    // From the left, and just enough to reach the next lower power of two.
                    _ => 0..2 * level.len() - level.len().next_power_of_two(),
                };
                let pairs = level[paired.clone()].chunks(2).map(|pair| forest.reduce(pair[0], pair[1]));
                let pairs: Vec<Tree> = pairs.collect();
                level.splice(paired, pairs);
            }
            level[0]
        })
    }
}

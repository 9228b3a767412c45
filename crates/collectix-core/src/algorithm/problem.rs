//! A call as the planner sees it: which algorithms can run it, and over what vector.

use super::Algorithm::{self, *};
use super::Collective::{self, *};
use super::compressed::{self, Sites};
use super::{bruck, double_tree};
use crate::plan::{Arithmetic, BufferMap, Plan, Schedule};
use crate::topology::Topology;

/// All that a plan depends on. Every rank of a call states the same problem.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// What is to be done.
    pub collective: Collective,
    /// The ranks that do it.
    pub topology: &'a Topology,
    /// Ignored by collectives that have no root.
    pub root: usize,
    /// Ignored by collectives that reduce nothing.
    pub arithmetic: Arithmetic,
    /// The ranks' parts differ in length.
    pub uneven: bool,
    /// Every element must get the same reduction tree, whatever its chunk, the root and the topology.
    pub reproducible: bool,
    /// In an all-gather, this rank's part already lies in its place in the output. Ranks may differ in this.
    pub is_part_in_place: bool,
}

impl<'a> Problem<'a> {
    /// The plainest form of a collective: root 0, equal parts, and no special arithmetic.
    pub fn new(collective: Collective, topology: &'a Topology) -> Self {
        Self {
            collective,
            topology,
            root: 0,
            arithmetic: Arithmetic::default(),
            uneven: false,
            reproducible: false,
            is_part_in_place: false,
        }
    }

    /// The algorithms that can run the problem: at least one. Of two that cost the same, the earlier
    /// is the better choice.
    pub fn algorithms(&self) -> impl Iterator<Item = Algorithm> + use<> {
        let algorithms: &[Algorithm] = match self.collective {
            AllReduce | ReduceScatter if self.arithmetic.compressed => &[Direct, TwoLevel],
            AllReduce if self.reproducible => &[RecursiveDoubling, HalvingDoubling, BinomialTree],
            Reduce if self.reproducible => &[BinomialTree, HalvingDoubling],
            ReduceScatter if self.reproducible => &[HalvingDoubling],
            Scan | ExclusiveScan if self.reproducible => &[RecursiveDoubling],
            AllToAll if self.uneven => &[Direct, Pairwise],

            AllReduce => &[
                RecursiveDoubling,
                Ring,
                HalvingDoubling,
                Bruck,
                Bcube,
                Direct,
                BinomialTree,
                DoubleBinaryTree,
                TwoLevel,
            ],
            Reduce => &[BinomialTree, Ring, HalvingDoubling, DoubleBinaryTree, Direct],
            Broadcast => &[BinomialTree, Ring, DoubleBinaryTree, Direct, TwoLevel],
            AllGather => &[Ring, RecursiveDoubling, Bruck, Bcube, Direct],
            Gather | Scatter => &[Direct, BinomialTree],
            ReduceScatter => &[Ring, HalvingDoubling, Bruck, Bcube, Direct, Pairwise],
            AllToAll => &[Direct, Pairwise, Bruck],
            Scan | ExclusiveScan => &[RecursiveDoubling, Ring],
            Barrier => &[Dissemination, BinomialTree, TwoLevel],
        };
        algorithms.iter().copied()
    }

    /// The schedule of `rank`.
    ///
    /// # Panics
    ///
    /// If `algorithm` is not among [`algorithms`](Self::algorithms).
    pub fn plan(&self, algorithm: Algorithm, rank: usize) -> Schedule {
        assert!(
            self.algorithms().any(|able| able == algorithm),
            "{algorithm} cannot run this {}",
            self.collective
        );
        let chunks = self.chunks(algorithm);
        let arithmetic = if self.collective.reduces() { self.arithmetic } else { Arithmetic::default() };
        let mut plan = Plan::new(rank, self.buffers(chunks, rank), arithmetic);
        match (self.collective, self.arithmetic.compressed) {
            (AllReduce, true) => {
                compressed::all_reduce(&mut plan, &Sites::new(self.topology, algorithm, rank))
            }
            (ReduceScatter, true) => {
                compressed::reduce_scatter(&mut plan, &Sites::new(self.topology, algorithm, rank));
            }
            _ => self.compose(&mut plan, algorithm, rank, 0..chunks),
        }
        plan.schedule()
    }

    /// Whether `algorithm` seats the ranks in the order of the topology's ring, and not in their own.
    pub fn follows_ring(&self, algorithm: Algorithm) -> bool {
        match (self.collective, algorithm) {
            // It goes by the hosts, which are numbered in the order of the ring.
            (_, TwoLevel) => false,
            _ if self.arithmetic.compressed => false,
            (AllReduce | Reduce, _) => !self.reproducible,
            (Broadcast | Barrier, _) | (AllGather | ReduceScatter, Ring) => true,
            // A scan is defined by the order of the ranks, and the rest send the parts of consecutive ranks together.
            _ => false,
        }
    }

    /// How many chunks `algorithm` cuts the vector into.
    pub(crate) fn chunks(&self, algorithm: Algorithm) -> usize {
        let ranks = self.topology.ranks();
        match (self.collective, algorithm) {
            _ if self.arithmetic.compressed => ranks,
            (AllToAll, Bruck) => bruck::all_to_all_chunks(ranks),
            (AllToAll, _) => 2 * ranks,
            (AllGather | Gather | Scatter | ReduceScatter, _) => ranks,
            (AllReduce, Ring | Bruck | Bcube | Direct) => ranks,
            (AllReduce, TwoLevel) => self.topology.smallest_host() * self.topology.hosts().len(),
            (Broadcast, TwoLevel) => self.topology.smallest_host(),
            (_, HalvingDoubling) => 1 << ranks.ilog2(),
            (_, DoubleBinaryTree) => double_tree::SLICES,
            _ => 1,
        }
    }

    /// How the buffers of `rank` map onto a vector of that many chunks.
    pub(crate) fn buffers(&self, chunks: usize, rank: usize) -> BufferMap {
        let ranks = self.topology.ranks();
        let (all, mine) = (0..chunks, rank..rank + 1);
        let all_if = |condition| if condition { 0..chunks } else { 0..0 };
        let (input, output, in_place) = match self.collective {
            AllReduce | Scan | Barrier => (all.clone(), all, true),
            Reduce => (all, all_if(rank == self.root), true),
            Broadcast => (all_if(rank == self.root), all_if(rank != self.root), true),
            ExclusiveScan => (all, all_if(rank > 0), true),
            AllGather => (mine, all, self.is_part_in_place),
            Gather => (mine, all_if(rank == self.root), false),
            Scatter => (all_if(rank == self.root), mine, false),
            ReduceScatter => (all, mine, false),
            AllToAll => (0..ranks, ranks..2 * ranks, false),
        };
        BufferMap { chunks, input, output, in_place }
    }
}

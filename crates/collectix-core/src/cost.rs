//! Picks an algorithm by estimating each one's time from latency and bandwidth.
//!
//! All ranks must reach the same choice, so the model uses only what they share, and only integers.
//! Times are in picoseconds.

use crate::algorithm::Algorithm::{self, *};
use crate::algorithm::Collective::{self, *};
use crate::algorithm::{Problem, SLICES, bases};

const LOCAL_COPY: LinkCost = LinkCost { latency: 20_000, per_byte: 50 }; // 20 ns, 20 GB/s
const SHARED_MEMORY: LinkCost = LinkCost { latency: 200_000, per_byte: 100 }; // 0.2 µs, 10 GB/s
/// Where ranks outnumber cores, each message waits for a context switch.
const CROWDED_MEMORY: LinkCost = LinkCost { latency: 5_000_000, ..SHARED_MEMORY }; // 5 µs
const NETWORK: LinkCost = LinkCost { latency: 15_000_000, per_byte: 400 }; // 15 µs, 2.5 GB/s

/// About how many bytes a rank must receive before it can forward any.
const SEGMENT: u64 = 64 << 10;
/// From this length on, two ranks of one host each reduce half of an all-reduce.
const MIN_SPLIT_BYTES: usize = 32 << 10;

/// The algorithm that should be quickest.
///
/// `bytes` is the length of the whole vector. For an all-to-all it is that of one side, or zero if
/// the parts are uneven, since the ranks then share no length.
pub fn choose(problem: &Problem, bytes: usize) -> Algorithm {
    // Between two ranks one exchange moves as many bytes as the ring's two, and waits only once. But each rank then
    // reduces the whole vector, and cannot lend it. On one host that costs more than a second wait.
    if problem.collective == AllReduce && problem.topology.ranks() <= 2 {
        let is_split = problem.topology.largest_host() == 2 && bytes >= MIN_SPLIT_BYTES;
        return if is_split { HalvingDoubling } else { RecursiveDoubling };
    }
    let rounds = bytes.div_ceil(problem.topology.round_bytes()).max(1);
    let round = RoundCost::new(problem, bytes.div_ceil(rounds) as u64);
    let time = |&algorithm: &Algorithm| {
        let each = round.time(problem.collective, algorithm);
        each.saturating_mul(rounds as u64).saturating_add(round.fill(problem.collective, algorithm))
    };
    problem.algorithms().min_by_key(time).expect("every problem has an algorithm")
}

#[derive(Clone, Copy)]
struct LinkCost {
    latency: u64,
    per_byte: u64,
}

impl LinkCost {
    fn within_host(problem: &Problem) -> Self {
        if problem.topology.is_oversubscribed() { CROWDED_MEMORY } else { SHARED_MEMORY }
    }

    /// Messages of `bytes` in all, each of which waits for the one before.
    fn steps(self, messages: u64, bytes: u64) -> u64 {
        messages * self.latency + bytes * self.per_byte
    }

    /// Messages of `bytes` in all that overlap, so that long ones hide all latency but the first.
    fn stream(self, messages: u64, bytes: u64) -> u64 {
        (messages * self.latency).max(self.steps(messages.min(1), bytes))
    }
}

/// One run of a plan.
#[derive(Clone, Copy)]
struct RoundCost<'a> {
    problem: &'a Problem<'a>,
    /// The slowest link among the ranks, which sets the pace of an algorithm that ignores hosts.
    link: LinkCost,
    ranks: u64,
    bytes: u64,
    /// The length of the vector as partial results.
    partial: u64,
}

impl<'a> RoundCost<'a> {
    fn new(problem: &'a Problem<'a>, bytes: u64) -> Self {
        let link = if problem.topology.hosts().len() == 1 { LinkCost::within_host(problem) } else { NETWORK };
        let widened = problem.collective.reduces() && problem.arithmetic.widened;
        let partial = if widened { 2 * bytes } else { bytes };
        Self { problem, link, ranks: problem.topology.ranks() as u64, bytes, partial }
    }

    /// The time that each round takes on the busiest path.
    fn time(self, collective: Collective, algorithm: Algorithm) -> u64 {
        let Self { link, ranks, bytes, partial, .. } = self;
        let (peers, depth, dimensions) = (ranks - 1, self.depth(), u64::from(ranks.ilog2()));
        // All of a vector but a rank's own part.
        let others = |vector: u64| vector - vector / ranks;
        let fold = if ranks.is_power_of_two() { 0 } else { link.steps(1, bytes) };
        // A run of parts that wraps around takes a second message, which follows closely on the first.
        let bruck = |vector| link.steps(depth, others(vector)) + depth.saturating_sub(1) * link.latency / 4;
        let bcube = |vector| {
            let mut share = vector;
            let stage = |base| {
                let given = share - share / base as u64;
                share -= given;
                link.stream(base as u64 - 1, given)
            };
            bases(ranks as usize).map(stage).sum()
        };
        let halving = fold + link.steps(dimensions, others(partial));

        match (collective, algorithm) {
            (_, TwoLevel) => self.two_level(collective),

            (AllReduce, RecursiveDoubling) => 2 * fold + link.steps(dimensions, dimensions * partial),
            (AllReduce, HalvingDoubling) => halving + link.steps(dimensions, others(bytes)) + fold,
            (AllReduce, BinomialTree | DoubleBinaryTree) => {
                self.time(Reduce, algorithm) + self.time(Broadcast, algorithm)
            }
            (AllReduce, _) => self.time(ReduceScatter, algorithm) + self.time(AllGather, algorithm),

            (Reduce, HalvingDoubling) => halving + link.steps(dimensions, others(bytes)),
            (Reduce | Broadcast, Direct) => link.stream(peers, peers * bytes),
            (Reduce, _) => Self { bytes: partial, ..self }.time(Broadcast, algorithm),
            (Broadcast, BinomialTree) => link.steps(depth, depth * bytes),
            (Broadcast, Ring) => link.steps(1, bytes),
            (Broadcast, _) => {
                let ticks = SLICES as u64 + 2 * depth;
                link.stream(ticks, ticks * bytes / SLICES as u64)
            }

            (ReduceScatter, Ring) => link.stream(peers, others(partial)),
            (ReduceScatter, HalvingDoubling) => halving + link.steps(u64::from(ranks > 2), bytes / ranks),
            (ReduceScatter, Bruck) => bruck(partial),
            (ReduceScatter, Bcube) => bcube(partial),
            (AllGather, RecursiveDoubling) => link.steps(depth, others(bytes)) + fold,
            (AllGather, Bruck) => bruck(bytes),
            (AllGather, Bcube) => bcube(bytes),
            (Gather | Scatter, BinomialTree) => link.steps(depth, others(bytes)),
            (AllToAll, Bruck) => {
                link.steps(depth, depth * bytes / 2) + LOCAL_COPY.steps(3 * ranks, (depth + 2) * bytes)
            }
            // One message for each peer, and no partial results in any.
            (ReduceScatter | AllGather | Gather | Scatter | AllToAll, _) => link.stream(peers, others(bytes)),

            (Scan, Ring) => link.steps(1, partial),
            (Scan, _) => link.steps(depth, depth * partial),
            (ExclusiveScan, _) => link.steps(1, bytes) + self.time(Scan, algorithm),

            (Barrier, Dissemination) => link.steps(depth, 0),
            (Barrier, _) => link.steps(2 * depth, 0),
        }
    }

    /// The time that a chain takes to reach its far end. It is paid once, as the rounds overlap.
    fn fill(self, collective: Collective, algorithm: Algorithm) -> u64 {
        let hop = |link: LinkCost| link.steps(1, self.partial.min(SEGMENT));
        match (collective, algorithm) {
            (Broadcast | Reduce | Scan | ExclusiveScan, Ring) => {
                self.ranks.saturating_sub(2) * hop(self.link)
            }
            (Broadcast, TwoLevel) => {
                (self.problem.topology.largest_host() as u64 - 1) * hop(LinkCost::within_host(self.problem))
            }
            _ => 0,
        }
    }

    fn two_level(self, collective: Collective) -> u64 {
        let topology = self.problem.topology;
        let (stripes, largest) = (topology.smallest_host() as u64, topology.largest_host() as u64);
        if topology.hosts().len() == 1 || largest == 1 {
            // With one host, or one rank on each, this would only repeat a flat algorithm.
            return u64::MAX;
        }
        let within = |ranks| Self { link: LinkCost::within_host(self.problem), ranks, ..self };
        let (carriers, tree) = (within(stripes), within(largest.div_ceil(stripes)));
        let (bytes, partial) = (self.bytes / stripes, self.partial / stripes);
        let hosts = Self { ranks: topology.hosts().len() as u64, bytes, partial, ..self };
        match collective {
            AllReduce => {
                tree.time(AllReduce, BinomialTree)
                    + carriers.time(AllReduce, Bruck)
                    + hosts.time(AllReduce, Bruck)
            }
            Broadcast => {
                let spread = carriers.time(AllGather, Bruck) + tree.time(Broadcast, BinomialTree);
                carriers.time(Broadcast, Ring) + hosts.time(Broadcast, BinomialTree) + spread
            }
            _ => within(largest).time(Barrier, BinomialTree) + hosts.time(Barrier, Dissemination),
        }
    }

    /// The base-two logarithm of the number of ranks, rounded up.
    fn depth(self) -> u64 {
        self.ranks.next_power_of_two().ilog2().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Arithmetic;
    use crate::topology::Topology;

    const MIB: usize = 1 << 20;

    fn cluster(hosts: usize, ranks_each: usize) -> Topology {
        Topology::new((0..hosts * ranks_each).map(|rank| rank / ranks_each))
    }

    #[test]
    fn short_vectors_get_few_steps_and_long_ones_few_bytes() {
        let expected = [
            (AllReduce, RecursiveDoubling, Ring),
            (Reduce, BinomialTree, Ring),
            (Broadcast, BinomialTree, Ring),
            (AllGather, RecursiveDoubling, Ring),
            (Gather, BinomialTree, Direct),
            (Scatter, BinomialTree, Direct),
            (ReduceScatter, Bruck, Ring),
            (AllToAll, Bruck, Direct),
            (Scan, RecursiveDoubling, Ring),
            (Barrier, Dissemination, Dissemination),
        ];
        for topology in [cluster(1, 8), cluster(8, 1)] {
            for (collective, short, long) in expected {
                let problem = Problem::new(collective, &topology);
                assert_eq!(
                    [64, 256 * MIB].map(|bytes| choose(&problem, bytes)),
                    [short, long],
                    "{collective}"
                );
            }
        }
    }

    #[test]
    fn ranks_that_share_cores_keep_to_few_steps_for_longer() {
        let choice = |is_oversubscribed| {
            choose(&Problem::new(AllReduce, &cluster(1, 8).oversubscribed(is_oversubscribed)), 8 << 10)
        };
        assert_ne!(choice(false), RecursiveDoubling);
        assert_eq!(choice(true), RecursiveDoubling);
    }

    #[test]
    fn two_ranks_all_reduce_in_one_exchange_unless_they_can_share_the_work_on_one_host() {
        let choices = |topology| {
            [0, 16, MIB, 1024 * MIB].map(|bytes| choose(&Problem::new(AllReduce, &topology), bytes))
        };
        assert_eq!(choices(cluster(2, 1)), [RecursiveDoubling; 4]);
        assert_eq!(
            choices(cluster(1, 2)),
            [RecursiveDoubling, RecursiveDoubling, HalvingDoubling, HalvingDoubling]
        );
    }

    #[test]
    fn a_small_all_reduce_talks_to_few_peers() {
        let sizes = (1..70).chain([1000, 16_384]);
        for topology in sizes.flat_map(|size| [cluster(1, size), cluster(size, 1), cluster(size, 8)]) {
            let problem = Problem::new(AllReduce, &topology);
            let peers = problem.plan(choose(&problem, 16), 0).peers.len();
            assert!(peers <= 2 * topology.ranks().ilog2() as usize, "{peers} of {}", topology.ranks());
        }
    }

    #[test]
    fn hosts_of_several_ranks_use_two_levels() {
        let topology = cluster(16, 8);
        for collective in [AllReduce, Broadcast, Barrier] {
            assert_eq!(choose(&Problem::new(collective, &topology), 64 * MIB), TwoLevel);
        }
    }

    #[test]
    fn a_long_chain_gives_way_to_the_double_tree() {
        assert_eq!(choose(&Problem::new(Broadcast, &cluster(100, 1)), 4 * MIB), DoubleBinaryTree);
    }

    #[test]
    fn wide_partial_results_are_kept_off_the_wire() {
        let topology = cluster(8, 1);
        let arithmetic = Arithmetic { widened: true, premultiplied: false };
        assert_eq!(choose(&Problem { arithmetic, ..Problem::new(AllReduce, &topology) }, 64 * MIB), Direct);
    }

    #[test]
    fn extreme_problems_get_an_algorithm_that_can_run_them() {
        let arithmetic = Arithmetic { widened: true, premultiplied: true };
        for topology in [cluster(1, 1), cluster(1, 3), cluster(131_071, 1), cluster(16_384, 8)] {
            for (&collective, strict) in Collective::ALL.iter().flat_map(|each| [(each, false), (each, true)])
            {
                let plain = Problem::new(collective, &topology);
                let problem = Problem { arithmetic, uneven: strict, reproducible: strict, ..plain };
                for choice in [0, 1, usize::MAX].map(|bytes| choose(&problem, bytes)) {
                    assert!(problem.algorithms().any(|algorithm| algorithm == choice));
                }
            }
        }
    }
}

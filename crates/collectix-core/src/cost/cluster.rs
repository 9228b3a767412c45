//! The times of a group that spans several machines or has a topology file, in nanoseconds.
//!
//! The arithmetic is IEEE 754's basic operations in a fixed order, which give the same bits on every processor.

use super::fabric::{Load, PACKET_BYTES};
use super::profile::{Pattern, Profile, Sequence};
use crate::algorithm::Algorithm::{self, *};
use crate::algorithm::Collective::{self, *};
use crate::algorithm::{Problem, SLICES};
use crate::network::LONGEST_FRAME;

/// An algorithm must beat those that its problem lists before it by this factor. Those have fewer peers, which counts
/// for more on a real network than in the model.
const MARGIN: f64 = 1.02;

/// The algorithm that should be quickest over so many rounds of this length.
pub fn choose(problem: &Problem, rounds: usize, bytes: usize) -> Algorithm {
    let is_distinct = |&algorithm: &Algorithm| algorithm != TwoLevel || problem.topology.has_two_levels();
    let timed = problem
        .algorithms()
        .filter(is_distinct)
        .map(|algorithm| (algorithm, estimate(problem, algorithm, rounds, bytes)));
    let best = timed.reduce(|best, next| if next.1 * MARGIN < best.1 { next } else { best });
    best.expect("every problem has an algorithm").0
}

fn estimate(problem: &Problem, algorithm: Algorithm, rounds: usize, bytes: usize) -> f64 {
    let (bytes, is_widened) = (bytes as f64, problem.collective.reduces() && problem.arithmetic.widened);
    let call = Call {
        problem,
        algorithm,
        rounds: rounds as f64,
        bytes,
        partial: if is_widened { 2.0 * bytes } else { bytes },
    };
    call.time(problem.collective)
}

/// A problem as one algorithm would run it.
#[derive(Clone, Copy)]
struct Call<'a> {
    problem: &'a Problem<'a>,
    algorithm: Algorithm,
    rounds: f64,
    /// The length of a round.
    bytes: f64,
    /// The same as partial results.
    partial: f64,
}

impl<'a> Call<'a> {
    fn time(self, collective: Collective) -> f64 {
        let Self { algorithm, rounds, bytes, partial, .. } = self;
        let part = bytes / self.problem.topology.ranks() as f64;
        match (collective, algorithm) {
            (Broadcast, TwoLevel) => self.broadcast_in_two_levels(),
            (AllReduce, BinomialTree | DoubleBinaryTree) => {
                let once = Self { rounds: 1.0, ..self };
                rounds * (once.time(Reduce) + once.time(Broadcast))
            }
            (AllReduce, Ring) => self.ring(partial) + self.ring(bytes),
            (ReduceScatter, Ring) => self.ring(partial),
            (AllGather, Ring) => self.ring(bytes),
            (Broadcast | Scan | ExclusiveScan, Ring) => self.chain(Pattern::Chain),
            // Its chain begins after the root, and so leaves the root's host and comes back.
            (Reduce, Ring) => self.chain(Pattern::Ring),
            (Reduce, BinomialTree) if self.problem.topology.largest_host() == 1 => {
                self.pipeline(Pattern::Binomial, partial)
            }
            (Reduce | Broadcast, BinomialTree) => self.tree(Pattern::Binomial, partial),
            (Reduce | Broadcast, DoubleBinaryTree) => self.double_tree(collective),
            // The root pays for each message that it receives, as it does for each that it sends.
            (Reduce | Broadcast, Direct) => self.pipeline(Pattern::Star, bytes),
            (Gather | Scatter, Direct) => self.pipeline(Pattern::Star, part),
            _ => self.steps(collective).repeated(rounds) * self.drift(collective),
        }
    }

    /// One round of an algorithm that is no pipeline.
    fn steps(self, collective: Collective) -> Sequence {
        let Self { algorithm, bytes, partial, .. } = self;
        let part = bytes / self.problem.topology.ranks() as f64;
        let in_shares = |pattern, bytes| self.profile(pattern).in_shares(bytes);
        let whole = |pattern, bytes| self.profile(pattern).whole(bytes);
        let fold = |bytes| whole(Pattern::Fold, bytes);
        match (collective, algorithm) {
            (AllReduce, TwoLevel) => {
                let half = |bytes| {
                    self.below_carriers(bytes)
                        + in_shares(Pattern::AmongCarriers, bytes)
                        + in_shares(Pattern::AmongHosts, bytes)
                };
                half(partial) + half(bytes)
            }
            (AllReduce, RecursiveDoubling) => fold(bytes) + whole(Pattern::Halving, partial) + fold(bytes),
            (AllReduce, HalvingDoubling) => {
                fold(bytes)
                    + in_shares(Pattern::Halving, partial)
                    + in_shares(Pattern::Halving, bytes)
                    + fold(bytes)
            }
            (AllReduce, _) => self.steps(ReduceScatter) + self.steps(AllGather),
            (Reduce, _) => {
                // The shares go back up a binomial tree, and the longest travel between the nearest seats.
                let halving = self.profile(Pattern::Halving);
                let levels = self.profile(Pattern::Binomial).steps.iter().zip(halving.steps.iter().rev());
                fold(bytes)
                    + halving.in_shares(partial)
                    + levels.map(|(level, it)| level.time(it.share * bytes)).sum()
            }

            (ReduceScatter, HalvingDoubling) => {
                fold(bytes) + in_shares(Pattern::Halving, partial) + whole(Pattern::Mirror, part)
            }
            (ReduceScatter, Bruck) => in_shares(Pattern::Bruck, partial),
            (ReduceScatter, Bcube) => in_shares(Pattern::Bcube, partial),
            (AllGather, RecursiveDoubling) => {
                let steps = &self.profile(Pattern::Halving).steps;
                let doubling = steps
                    .iter()
                    .zip(steps.iter().rev())
                    .map(|(step, mirror)| step.time(mirror.share * bytes));
                fold(part) + doubling.sum() + fold(bytes)
            }
            (AllGather, Bruck) => in_shares(Pattern::Bruck, bytes),
            (AllGather, Bcube) => in_shares(Pattern::Bcube, bytes),
            (AllToAll, Bruck) => whole(Pattern::Bruck, bytes / 2.0),
            // One message for each peer, and no partial results in any.
            (ReduceScatter | AllGather | AllToAll, _) => in_shares(Pattern::AllPairs, bytes),

            (Gather | Scatter | Broadcast, _) => in_shares(Pattern::Binomial, bytes),
            (Scan | ExclusiveScan, _) => whole(Pattern::Bruck, partial),

            (Barrier, Dissemination) => whole(Pattern::Bruck, 0.0),
            (Barrier, TwoLevel) => {
                let within = self.below_carriers(0.0) + whole(Pattern::AmongCarriers, 0.0);
                within + whole(Pattern::AmongHosts, 0.0) + within
            }
            (Barrier, _) => whole(Pattern::Binomial, 0.0) + whole(Pattern::Binomial, 0.0),
        }
    }

    /// How much slower the rounds are than their steps in lock-step. Ranks that change partners fall out of step if some
    /// are quicker, and then an early message takes bandwidth from one that is awaited. That grows with the rounds, and
    /// begins in the first round if there are many steps and a message has several frames.
    /// The factors are fitted to the simulator.
    fn drift(self, collective: Collective) -> f64 {
        let shares_hosts = self.problem.topology.largest_host() > 1;
        let has_many_steps = collective == AllReduce
            && matches!(self.algorithm, HalvingDoubling | TwoLevel)
            && self.problem.topology.hosts().len() >= 8;
        let at_first = if has_many_steps && self.bytes / 2.0 > LONGEST_FRAME as f64 { 0.12 } else { 0.0 };
        let in_the_end = match self.algorithm {
            HalvingDoubling if collective == Reduce => 0.5,
            HalvingDoubling if !shares_hosts && self.profile(Pattern::Halving).is_lopsided => {
                if collective == AllReduce { 0.25 } else { 0.55 }
            }
            Direct | Pairwise | Bcube if shares_hosts => 0.2,
            _ => 0.0,
        };
        let later_rounds = 1.0 - 1.0 / self.rounds;
        1.0 + at_first + in_the_end * later_rounds * later_rounds
    }

    fn below_carriers(self, bytes: f64) -> Sequence {
        self.profile(Pattern::BelowCarriers).whole(bytes)
    }

    fn profile(self, pattern: Pattern) -> &'a Profile {
        Profile::of(self.problem.topology, pattern, self.problem.follows_ring(self.algorithm))
    }

    /// Data that flows one way, so that the rounds follow each other without a gap.
    fn pipeline(self, pattern: Pattern, bytes: f64) -> f64 {
        let profile = self.profile(pattern);
        profile.fill(bytes) + self.rounds * profile.streamed.time(bytes)
    }

    /// Each step takes as long as the busiest part of the ring, or as the average hop if that is longer. A slow hop is
    /// made up for by the quick ones, because each part passes them all.
    fn ring(self, bytes: f64) -> f64 {
        let (profile, ranks) = (self.profile(Pattern::Ring), self.problem.topology.ranks() as f64);
        let part = bytes / ranks;
        let step = profile.streamed.time(part).max(profile.crossing(part.min(PACKET_BYTES)) / ranks);
        self.rounds * (ranks - 1.0) * step + profile.latency() / self.problem.topology.hosts().len() as f64
    }

    /// A whole frame moves at a time until it first leaves a host.
    fn chain(self, pattern: Pattern) -> f64 {
        let along_host = |bytes: f64| self.profile(Pattern::AlongHost).crossing(self.partial.min(bytes));
        self.pipeline(pattern, self.partial) + along_host(LONGEST_FRAME as f64) - along_host(PACKET_BYTES)
    }

    /// A rank serves its second child only once it has the whole round, and its children then share its bandwidth. So a
    /// binomial tree takes longer to fill than one packet would. How much longer is fitted to the simulator.
    fn tree(self, pattern: Pattern, bytes: f64) -> f64 {
        let profile = self.profile(pattern);
        let beyond_packet = profile.crossing(bytes) - profile.crossing(bytes.min(PACKET_BYTES));
        self.pipeline(pattern, bytes) + beyond_packet * profile.steps.len().saturating_sub(1) as f64 / 5.0
    }

    /// A rank takes its slices in the order of the timetable, so each round waits for a part of the trees' depth. The
    /// factors are fitted to the simulator.
    fn double_tree(self, collective: Collective) -> f64 {
        let bytes = if collective == Reduce { self.partial } else { self.bytes };
        let (profile, slice) = (self.profile(Pattern::DoubleTree), bytes / SLICES as f64);
        let depth = profile.steps.len() as f64;
        let wait = (0.45 * profile.edge.latency).max(0.7 * profile.latency() / depth);
        let by_timetable = (SLICES as f64 + 0.55 * depth) * (slice * profile.edge.per_byte + wait);
        let busiest = Load { copy: 1.25 * profile.streamed.copy, ..profile.streamed };
        profile.fill(slice) + self.rounds * by_timetable.max((SLICES / 2) as f64 * busiest.time(slice))
    }

    /// The root's host passes the vector along a chain, and the others gather its stripes while more of them arrive.
    fn broadcast_in_two_levels(self) -> f64 {
        let Self { rounds, bytes, .. } = self;
        let stripe = bytes / self.problem.topology.smallest_host() as f64;
        let source = self.profile(Pattern::AlongHost).crossing(bytes.min(LONGEST_FRAME as f64));
        let spread = (self.profile(Pattern::AmongCarriers).in_shares(bytes) + self.below_carriers(bytes))
            .repeated(1.0);
        source + self.tree(Pattern::DownHosts, stripe).max(rounds * spread * 1.5) + spread
    }
}

//! What each pattern of messages costs on one topology, whatever the length of the vector.
//!
//! Working a profile out visits each rank once for each step. So it is done on first use, and kept with the topology.
//! A rooted pattern is profiled for the first seat, and a pattern that runs backwards costs what it does forwards.

use std::iter::Sum;
use std::ops::Add;
use std::sync::OnceLock;

use strum::EnumCount;

use super::fabric::{Fabric, Hop, Load, PACKET_BYTES, Traffic};
use crate::algorithm::{SLICES, bases, doubling_distances, edges_between, first_seat};
use crate::topology::Topology;

#[derive(Clone, Copy, EnumCount)]
pub enum Pattern {
    /// Each seat sends the vector to the next, and the last to the first.
    Ring,
    /// The same without the last seat's message.
    Chain,
    /// A chain through the ranks of the first host.
    AlongHost,
    /// The seats beyond a power of two hand the vector to their neighbours.
    Fold,
    /// The corners of the cube exchange half of the vector along the first dimension, then a quarter, and so on.
    Halving,
    /// Each corner sends the vector to the corner whose number is its own with the bits reversed.
    Mirror,
    /// An all-gather over doubling distances.
    Bruck,
    /// A reduce-scatter within groups, for each factor of the number of seats.
    Bcube,
    /// Each seat sends a part to each other.
    AllPairs,
    /// The first seat sends the vector to each other.
    Star,
    /// A scatter down a binomial tree.
    Binomial,
    /// Two binary trees, whose messages are slices.
    DoubleTree,
    /// On each host, a broadcast from the ranks that carry stripes to the rest.
    BelowCarriers,
    /// On each host, an all-gather among the ranks that carry stripes.
    AmongCarriers,
    /// For each stripe, an all-gather among the hosts.
    AmongHosts,
    /// For each stripe, a broadcast down a binomial tree of hosts.
    DownHosts,
}

#[derive(Default)]
pub struct Profile {
    pub steps: Vec<Step>,
    /// The load if all steps run at once. Only rings, chains, stars and trees have it.
    pub streamed: Load,
    /// Whether an uplink holds back only some of the messages of a step.
    pub is_lopsided: bool,
    /// The average edge. Only the double tree has it.
    pub edge: Hop,
}

/// Messages that travel at the same time.
#[derive(Clone, Copy)]
pub struct Step {
    /// The length of each, as a share of the vector.
    pub share: f64,
    /// What the step adds to the latencies along the longest path.
    pub latency: f64,
    pub load: Load,
}

impl Profile {
    /// The profile with the ranks in the order of the topology's ring, or else in their own.
    pub fn of(topology: &Topology, pattern: Pattern, follows_ring: bool) -> &Self {
        let is_reordered = follows_ring && topology.is_reordered();
        let all = topology.memo(<[[OnceLock<Self>; 2]; Pattern::COUNT]>::default);
        all[pattern as usize][usize::from(is_reordered)].get_or_init(|| {
            let fabric = Fabric::new(topology);
            let mut profiler = Profiler::new(&fabric, is_reordered);
            profiler.run(pattern);
            Self { streamed: profiler.streamed.load(), ..profiler.profile }
        })
    }

    /// The steps of one round, if each sends its share of `bytes`.
    pub fn in_shares(&self, bytes: f64) -> Sequence {
        self.steps.iter().map(|step| step.time(step.share * bytes)).sum()
    }

    /// The steps of one round, if each sends all `bytes`.
    pub fn whole(&self, bytes: f64) -> Sequence {
        self.steps.iter().map(|step| step.time(bytes)).sum()
    }

    /// The latencies along the longest path.
    pub fn latency(&self) -> f64 {
        self.steps.iter().map(|step| step.latency).sum()
    }

    /// How long these bytes take along the longest path, if each rank waits for all of them.
    pub fn crossing(&self, bytes: f64) -> f64 {
        self.steps.iter().map(|step| step.latency + step.load.time(bytes)).sum()
    }

    /// How much longer than its busiest part a pipeline takes, because its first packet must pass every step.
    pub fn fill(&self, bytes: f64) -> f64 {
        let packet = bytes.min(PACKET_BYTES);
        (self.crossing(packet) - self.streamed.time(packet)).max(self.latency())
    }
}

impl Step {
    pub fn time(self, bytes: f64) -> Sequence {
        let hidden = self.load.stagger(bytes).min(self.latency);
        // Copies within a host go on while messages to other hosts travel. About half of them come after those.
        let copying = self.load.time(bytes) - Load { copy: 0.0, ..self.load }.time(bytes);
        let beside = if self.load.wire > 0.0 { (copying / 2.0).min(self.latency - hidden) } else { 0.0 };
        Sequence { time: self.latency + self.load.time(bytes) - hidden - beside, tail: hidden }
    }
}

/// Steps that each wait for the one before.
///
/// Senders that share an interface or an uplink take turns. So one's message travels while the next one's leaves, which
/// hides latency. Only the last sender's must be waited for, and only once.
#[derive(Clone, Copy, Default)]
pub struct Sequence {
    time: f64,
    tail: f64,
}

impl Sequence {
    /// The time of running the steps so often.
    pub fn repeated(self, rounds: f64) -> f64 {
        rounds * self.time + self.tail
    }
}

impl Add for Sequence {
    type Output = Self;

    fn add(self, next: Self) -> Self {
        Self { time: self.time + next.time, tail: self.tail.max(next.tail) }
    }
}

impl Sum for Sequence {
    fn sum<I: Iterator<Item = Self>>(steps: I) -> Self {
        steps.fold(Self::default(), Self::add)
    }
}

struct Profiler<'a> {
    fabric: &'a Fabric<'a>,
    is_reordered: bool,
    /// The latencies along the longest path to each rank so far.
    clocks: Vec<f64>,
    streamed: Traffic<'a>,
    profile: Profile,
}

impl<'a> Profiler<'a> {
    fn new(fabric: &'a Fabric, is_reordered: bool) -> Self {
        let clocks = vec![0.0; fabric.topology.ranks()];
        Self { fabric, is_reordered, clocks, streamed: Traffic::new(fabric), profile: Profile::default() }
    }

    fn run(&mut self, pattern: Pattern) {
        let (topology, is_reordered) = (self.fabric.topology, self.is_reordered);
        let (seats, hosts, stripes) = (topology.ranks(), topology.hosts(), topology.smallest_host());
        let rank_at = |seat| if is_reordered { topology.rank_at(seat) } else { seat };
        let (pairs, corners) = (seats - (1 << seats.ilog2()), 1 << seats.ilog2());
        let leader = |corner: usize| rank_at(first_seat(seats, corner));
        match pattern {
            Pattern::Ring => self.path((0..seats).map(|seat| (rank_at(seat), rank_at((seat + 1) % seats)))),
            Pattern::Chain => self.path((1..seats).map(|seat| (rank_at(seat - 1), rank_at(seat)))),
            Pattern::AlongHost => self.path(hosts[0].windows(2).map(|pair| (pair[0], pair[1]))),
            Pattern::Fold if pairs == 0 => {}
            Pattern::Fold => {
                self.step(1.0, (0..pairs).map(|pair| (rank_at(2 * pair + 1), rank_at(2 * pair))))
            }
            Pattern::Halving => doubling_distances(corners).for_each(|bit| {
                self.step(
                    0.5 / bit as f64,
                    (0..corners).map(|corner| (leader(corner), leader(corner ^ bit))),
                );
            }),
            Pattern::Mirror => {
                let mirror = |corner: usize| corner.reverse_bits() >> (usize::BITS - corners.ilog2());
                let moved = (0..corners).filter(|&corner| mirror(corner) != corner);
                self.step(1.0, moved.map(|corner| (leader(corner), leader(mirror(corner)))));
            }
            Pattern::Bruck => self.bruck(1, seats, 1.0, |_, seat| rank_at(seat)),
            Pattern::Bcube => {
                bases(seats).fold(1, |weight, base| {
                    self.exchange(base, weight, rank_at);
                    weight * base
                });
            }
            Pattern::AllPairs => self.exchange(seats, 1, rank_at),
            Pattern::Star => self.pipelined_step(1.0, (1..seats).map(|seat| (rank_at(0), rank_at(seat)))),
            Pattern::Binomial => self.binomial(1, seats, |_, seat| Some(rank_at(seat))),
            Pattern::DoubleTree => self.double_tree(rank_at),
            Pattern::BelowCarriers => {
                let rank =
                    |tree: usize, seat| hosts[tree / stripes].get(tree % stripes + seat * stripes).copied();
                self.binomial(hosts.len() * stripes, topology.largest_host().div_ceil(stripes), rank);
            }
            Pattern::AmongCarriers => self.bruck(hosts.len(), stripes, 1.0, |host, seat| hosts[host][seat]),
            Pattern::AmongHosts => {
                self.bruck(stripes, hosts.len(), 1.0 / stripes as f64, |stripe, host| hosts[host][stripe]);
            }
            Pattern::DownHosts => {
                self.binomial(stripes, hosts.len(), |stripe, host| Some(hosts[host][stripe]))
            }
        }
    }

    /// Messages between pairs of ranks, each of which waits for all that its sender has been sent before.
    fn step(&mut self, share: f64, messages: impl Iterator<Item = (usize, usize)>) {
        self.step_after(&self.clocks.clone(), share, messages);
    }

    /// A step whose messages may also flow together with those of the other steps.
    fn pipelined_step(&mut self, share: f64, messages: impl Iterator<Item = (usize, usize)> + Clone) {
        messages.clone().for_each(|(from, to)| _ = self.streamed.send(from, to));
        self.step(share, messages);
    }

    /// Messages that leave when their senders' clocks showed the times `before`.
    fn step_after(&mut self, before: &[f64], share: f64, messages: impl Iterator<Item = (usize, usize)>) {
        let mut traffic = Traffic::new(self.fabric);
        for (from, to) in messages {
            self.clocks[to] = self.clocks[to].max(before[from] + traffic.send(from, to).latency);
        }
        self.end_step(share, &traffic);
    }

    fn end_step(&mut self, share: f64, traffic: &Traffic) -> &mut Step {
        let latency = self.clocks.iter().copied().fold(0.0, f64::max) - self.profile.latency();
        self.profile.steps.push(Step { share, latency, load: traffic.load() });
        self.profile.is_lopsided |= traffic.is_lopsided();
        self.profile.steps.last_mut().expect("a step has just been added")
    }

    /// Messages that each wait for the one before. Their costs are added up, to keep the steps few.
    fn path(&mut self, messages: impl Iterator<Item = (usize, usize)>) {
        let topology = self.fabric.topology;
        let mut steps = [Step { share: 1.0, latency: 0.0, load: Load::default() }; 2];
        for (from, to) in messages {
            let (hop, is_near) =
                (self.streamed.send(from, to), topology.host_of(from) == topology.host_of(to));
            let Step { latency, load, .. } = &mut steps[usize::from(is_near)];
            *latency += hop.latency;
            load.overhead += hop.overhead;
            if is_near {
                (load.copy, load.copy_overhead) = (load.copy + hop.per_byte, load.overhead);
            } else {
                load.wire += hop.per_byte;
            }
        }
        self.profile.steps.extend(steps);
    }

    /// All-gathers of a `share` of the vector in several teams at once.
    fn bruck(&mut self, teams: usize, seats: usize, share: f64, rank: impl Fn(usize, usize) -> usize) {
        let mut before = Vec::new();
        for distance in doubling_distances(seats) {
            let parts = distance.min(seats - distance);
            let message = |(team, seat)| (rank(team, (seat + distance) % seats), rank(team, seat));
            // A last step of few parts sends none that the step before has brought.
            if 2 * parts > distance {
                before.clone_from(&self.clocks);
            }
            self.step_after(&before, share * parts as f64 / seats as f64, members(teams, seats).map(message));
            // A run of parts that wraps around takes a second message.
            if let Some(step) = self.profile.steps.last_mut().filter(|_| parts > 1) {
                step.load.overhead *= 1.5;
            }
        }
    }

    /// Scatters down several trees at once. A tree may lack some of its last seats.
    fn binomial(&mut self, trees: usize, seats: usize, rank: impl Fn(usize, usize) -> Option<usize>) {
        let (pairs, corners) = (seats - (1 << seats.ilog2()), 1 << seats.ilog2());
        let leader = |tree, corner: usize| rank(tree, first_seat(seats, corner));
        for bit in doubling_distances(corners).rev() {
            let edge = |(tree, index)| leader(tree, 2 * bit * index).zip(leader(tree, 2 * bit * index + bit));
            self.pipelined_step(
                bit as f64 / corners as f64,
                members(trees, corners / bit / 2).filter_map(edge),
            );
        }
        if pairs > 0 {
            let edge = |(tree, pair)| rank(tree, 2 * pair).zip(rank(tree, 2 * pair + 1));
            self.pipelined_step(1.0 / seats as f64, members(trees, pairs).filter_map(edge));
        }
    }

    /// Every seat sends a part to each that differs from it only in the digit of this base and weight.
    fn exchange(&mut self, base: usize, weight: usize, rank_at: impl Fn(usize) -> usize) {
        let (seats, mut traffic) = (self.fabric.topology.ranks(), Traffic::new(self.fabric));
        for (high, low) in members(seats / base / weight, weight) {
            let mut ranks =
                Vec::from_iter((0..base).map(|digit| rank_at((high * base + digit) * weight + low)));
            let start = ranks.iter().map(|&rank| self.clocks[rank]).fold(0.0, f64::max);
            let end = start + traffic.exchange(&mut ranks);
            ranks.iter().for_each(|&rank| self.clocks[rank] = end);
        }
        // Each seat needs a message from every other, so one that goes first at its interface gains little.
        let alone = if self.fabric.topology.largest_host() > 1 { 0.75 } else { 1.0 };
        let load = &mut self.end_step(weight as f64 / seats as f64, &traffic).load;
        load.wire_alone = alone * load.wire;
    }

    /// The steps are the ticks of the trees' timetable, as the first slice of each tree meets them.
    fn double_tree(&mut self, rank_at: impl Fn(usize) -> usize) {
        let seats = self.fabric.topology.ranks();
        let edges =
            |tree| edges_between(seats, tree).into_iter().map(move |(from, to, tick)| (tick, tree, from, to));
        let mut edges = Vec::from_iter((0..2).flat_map(edges));
        edges.sort_unstable();
        let mut clocks = vec![[0.0; 2]; seats];
        for tick in edges.chunk_by(|one, other| one.0 == other.0) {
            let mut traffic = Traffic::new(self.fabric);
            for &(_, tree, from, to) in tick {
                self.streamed.send(rank_at(from), rank_at(to));
                let hop = traffic.send(rank_at(from), rank_at(to));
                self.profile.edge.per_byte += hop.per_byte / edges.len() as f64;
                self.profile.edge.latency += hop.latency / edges.len() as f64;
                clocks[to][tree] = clocks[from][tree] + hop.latency;
                self.clocks[rank_at(to)] = f64::max(clocks[to][0], clocks[to][1]);
            }
            self.end_step(1.0 / SLICES as f64, &traffic);
        }
    }
}

/// Each seat of each team.
fn members(teams: usize, seats: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..teams).flat_map(move |team| (0..seats).map(move |seat| (team, seat)))
}

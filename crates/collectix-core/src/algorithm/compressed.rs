//! Reductions whose messages between sites are rounded by a codec.
//!
//! A *site* is a host in the two-level algorithm, and a single rank in the direct one. Each part of the vector has an
//! *owner*, which is the rank of the same number, and a *delegate* at each site. The owner is its own site's delegate.
//!
//! 1. A site's ranks reduce each part, exactly, at its delegate.
//! 2. The delegates send their sums to the owner. That is the first rounding.
//! 3. The owner sends the whole sum back to the delegates. That is the second rounding.
//! 4. The delegates pass the result on within their sites, exactly.
//!
//! No rounded value is added to and sent on, as it would be around a ring. So the roundings do not grow with the ranks.
//! The scheme is that of Wang et al., "ZeRO++: Extremely efficient collective communication for giant model
//! training", 2023.

use super::Algorithm;
use crate::plan::{Chunks, Plan};
use crate::topology::Topology;

/// Phases 1 and 2, which leave this rank's part finished.
pub fn reduce_scatter(plan: &mut Plan, sites: &Sites) {
    reduce_at_owner(plan, sites);
    plan.finish(part(sites.me), sites.ranks);
}

pub fn all_reduce(plan: &mut Plan, sites: &Sites) {
    reduce_at_owner(plan, sites);
    for (ahead, behind) in shifts(&sites.members, sites.own) {
        plan.send_coded(sites.delegate(ahead, sites.me), part(sites.me));
        for owner in sites.delegated_to(sites.me, behind) {
            plan.recv_coded(owner, part(owner));
            plan.finish(part(owner), sites.ranks);
        }
    }
    if sites.members.len() > 1 {
        // The owner must end with the bits that the others have decoded.
        plan.round(part(sites.me));
    }
    plan.finish(part(sites.me), sites.ranks);

    for (&ahead, &behind) in shifts(sites.neighbours(), sites.seat(sites.me)) {
        sites.parts_of(sites.me).for_each(|part| plan.send(ahead, part));
        sites.parts_of(behind).for_each(|part| plan.recv(behind, part));
    }
}

fn reduce_at_owner(plan: &mut Plan, sites: &Sites) {
    for (&ahead, &behind) in shifts(sites.neighbours(), sites.seat(sites.me)) {
        sites.parts_of(ahead).for_each(|part| plan.send(ahead, part));
        sites.parts_of(sites.me).for_each(|part| plan.recv_reduce(behind, part));
    }
    for (ahead, behind) in shifts(&sites.members, sites.own) {
        sites.delegated_to(sites.me, ahead).for_each(|owner| plan.send_coded(owner, part(owner)));
        plan.recv_reduce_coded(sites.delegate(behind, sites.me), part(sites.me));
    }
}

fn part(owner: usize) -> Chunks {
    owner..owner + 1
}

/// The items after and before the one at `own`, at ever greater distances.
fn shifts<T>(items: &[T], own: usize) -> impl Iterator<Item = (&T, &T)> {
    let len = items.len();
    (1..len).map(move |step| (&items[(own + step) % len], &items[(own + len - step) % len]))
}

/// The sites, as one rank sees them.
pub struct Sites {
    /// The ranks of each site, in ascending order.
    members: Vec<Vec<usize>>,
    /// For each rank, its position when the sites are laid end to end.
    positions: Vec<usize>,
    own: usize,
    me: usize,
    ranks: usize,
}

impl Sites {
    pub fn new(topology: &Topology, algorithm: Algorithm, me: usize) -> Self {
        let ranks = topology.ranks();
        let (members, own) = match algorithm {
            Algorithm::TwoLevel => (topology.hosts().to_vec(), topology.host_of(me)),
            _ => ((0..ranks).map(|rank| vec![rank]).collect(), me),
        };
        let mut positions = vec![0; ranks];
        members.iter().flatten().enumerate().for_each(|(position, &rank)| positions[rank] = position);
        Self { members, positions, own, me, ranks }
    }

    fn neighbours(&self) -> &[usize] {
        &self.members[self.own]
    }

    /// The place of a rank of this site among the [neighbours](Self::neighbours).
    fn seat(&self, rank: usize) -> usize {
        self.positions[rank] - self.positions[self.neighbours()[0]]
    }

    /// The delegate of `owner`'s part at a site. The parts are dealt out in turn, so the site's ranks have equal shares.
    fn delegate(&self, site: &[usize], owner: usize) -> usize {
        let first = self.positions[site[0]];
        site[(self.positions[owner] + site.len() - first % site.len()) % site.len()]
    }

    /// Those of `owners` whose delegate at this site is `rank`.
    fn delegated_to(&self, rank: usize, owners: &[usize]) -> impl Iterator<Item = usize> {
        owners.iter().copied().filter(move |&owner| self.delegate(self.neighbours(), owner) == rank)
    }

    /// All the parts whose delegate at this site is `rank`.
    fn parts_of(&self, rank: usize) -> impl Iterator<Item = Chunks> {
        self.members.iter().flat_map(move |owners| self.delegated_to(rank, owners)).map(part)
    }
}

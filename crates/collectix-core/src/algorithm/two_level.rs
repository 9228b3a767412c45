//! Two levels: shared memory within a host, and the network only between hosts.
//!
//! The vector is cut into as many stripes as the smallest host has ranks. On every host, the `i`-th
//! rank carries stripe `i` over the network, so that no single core or connection carries it all.
//! Any further ranks of a host hang below the carriers in binomial trees.

use super::binomial::Tree;
use super::team::{Shares, Team};
use super::{bruck, chain, dissemination};
use crate::plan::{Chunks, Plan};
use crate::topology::Topology;

/// Reduces a vector of one chunk for each stripe and host.
pub fn all_reduce(plan: &mut Plan, position: Position, chunks: Chunks) {
    let tree = position.tree(position.stripes);
    tree.reduce(plan, chunks.clone());
    position.as_carrier(|carriers, hosts| {
        let stripes = Shares::of(chunks.clone(), carriers.len);
        let shares = Shares::of(stripes.at(carriers.me), hosts.len);
        bruck::reduce_scatter(plan, carriers, stripes);
        bruck::reduce_scatter(plan, hosts, shares);
        plan.finish(shares.at(hosts.me), position.topology.ranks());
        bruck::all_gather(plan, hosts, shares);
        bruck::all_gather(plan, carriers, stripes);
    });
    tree.broadcast(plan, chunks);
}

/// Broadcasts a vector of one chunk for each stripe from rank `root`.
pub fn broadcast(plan: &mut Plan, position: Position, root: usize, chunks: Chunks) {
    let source = Position::new(position.topology, root);
    let at_source = position.host == source.host;
    if at_source {
        let rank_at = |seat| position.neighbours()[seat];
        let host = Team::new(position.neighbours().len(), position.seat, &rank_at);
        chain::broadcast(plan, host, source.seat, chunks.clone());
    }
    position.as_carrier(|carriers, hosts| {
        let stripes = Shares::of(chunks.clone(), carriers.len);
        Tree::new(hosts, source.host).broadcast(plan, stripes.at(carriers.me));
        if !at_source {
            bruck::all_gather(plan, carriers, stripes);
        }
    });
    if !at_source {
        position.tree(position.stripes).broadcast(plan, chunks);
    }
}

/// A barrier has no data to stripe, so only each host's first rank uses the network.
pub fn barrier(plan: &mut Plan, position: Position, signal: Chunks) {
    let tree = position.tree(1);
    tree.fan_in(plan, signal.clone());
    if position.seat == 0 {
        position.as_carrier(|_, hosts| dissemination::barrier(plan, hosts, signal.clone()));
    }
    tree.broadcast(plan, signal);
}

/// Where a rank sits in the topology.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    topology: &'a Topology,
    stripes: usize,
    host: usize,
    /// Its position among the ranks of its host.
    seat: usize,
}

impl<'a> Position<'a> {
    pub fn new(topology: &'a Topology, rank: usize) -> Self {
        let host = topology.host_of(rank);
        let seat = topology.hosts()[host].partition_point(|&other| other < rank);
        Self { topology, stripes: topology.smallest_host(), host, seat }
    }

    fn neighbours(self) -> &'a [usize] {
        &self.topology.hosts()[self.host]
    }

    /// This rank's tree, when the host's ranks are dealt out below the first `roots` of them.
    fn tree(self, roots: usize) -> Tree {
        let root = self.seat % roots;
        let rank_at = |index| self.neighbours()[root + index * roots];
        let len = (self.neighbours().len() - root).div_ceil(roots);
        Tree::new(Team::new(len, self.seat / roots, &rank_at), 0)
    }

    /// If this rank carries a stripe, runs `steps` with the carriers of its host and those of its stripe.
    fn as_carrier(self, steps: impl FnOnce(Team, Team)) {
        if self.seat < self.stripes {
            let hosts = self.topology.hosts();
            let (on_my_host, of_my_stripe) =
                (|seat| self.neighbours()[seat], |host: usize| hosts[host][self.seat]);
            steps(
                Team::new(self.stripes, self.seat, &on_my_host),
                Team::new(hosts.len(), self.host, &of_my_stripe),
            );
        }
    }
}

//! Each collective, put together from the phases that each algorithm provides, such as reduce-scatter and all-gather.

use super::Algorithm::{self, *};
use super::Collective::*;
use super::binomial::Tree;
use super::cube::Cube;
use super::team::{Shares, Team};
use super::two_level::{self, Position};
use super::{
    Problem, bcube, bruck, chain, direct, dissemination, double_tree, doubling, halving, pairwise, ring,
};
use crate::plan::{Chunks, Plan};

impl Problem<'_> {
    /// Writes the steps of `rank` over the vector `all`, for one of [`Self::algorithms`].
    pub(super) fn compose(&self, plan: &mut Plan, algorithm: Algorithm, rank: usize, all: Chunks) {
        let (topology, follows_ring) = (self.topology, self.follows_ring(algorithm));
        let rank_at = |seat| if follows_ring { topology.rank_at(seat) } else { seat };
        let seat_of = |rank| if follows_ring { topology.seat_of(rank) } else { rank };
        let team = Team::new(topology.ranks(), seat_of(rank), &rank_at);
        // From here on the root is a seat.
        let seated = Self { root: if self.collective.is_rooted() { seat_of(self.root) } else { 0 }, ..*self };
        let steps = match self.collective {
            AllReduce => Self::all_reduce,
            Reduce => Self::reduce,
            Broadcast => Self::broadcast,
            AllGather => Self::all_gather,
            Gather => Self::gather,
            Scatter => Self::scatter,
            ReduceScatter => Self::reduce_scatter,
            AllToAll => Self::all_to_all,
            Scan => Self::scan,
            ExclusiveScan => Self::exclusive_scan,
            Barrier => Self::barrier,
        };
        steps(&seated, plan, algorithm, team, all);
    }

    fn all_reduce(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        match algorithm {
            RecursiveDoubling => doubling::all_reduce(plan, Cube::new(team, 0), all),
            HalvingDoubling => halving::all_reduce(plan, Cube::new(team, 0)),
            TwoLevel => two_level::all_reduce(plan, Position::new(self.topology, team.me), all),
            BinomialTree | DoubleBinaryTree => {
                self.reduce(plan, algorithm, team, all.clone());
                self.broadcast(plan, algorithm, team, all);
            }
            _ => {
                self.reduce_scatter(plan, algorithm, team, all.clone());
                self.all_gather(plan, algorithm, team, all);
            }
        }
    }

    fn reduce(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        match algorithm {
            // These two algorithms finish the vector themselves, piece by piece.
            HalvingDoubling => return halving::reduce(plan, Cube::new(team, self.root)),
            DoubleBinaryTree => return double_tree::reduce(plan, team, self.root),
            BinomialTree => Tree::new(team, self.root).reduce(plan, all.clone()),
            Ring => chain::reduce(plan, team, self.root, all.clone()),
            Direct => direct::to_root(plan, team, self.root, Plan::recv_reduce, |_| all.clone()),
            _ => unreachable!(),
        }
        if team.me == self.root {
            plan.finish(all, team.len);
        }
    }

    fn broadcast(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        match algorithm {
            BinomialTree => Tree::new(team, self.root).broadcast(plan, all),
            Ring => chain::broadcast(plan, team, self.root, all),
            DoubleBinaryTree => double_tree::broadcast(plan, team, self.root),
            Direct => direct::from_root(plan, team, self.root, |_| all.clone()),
            TwoLevel => two_level::broadcast(plan, Position::new(self.topology, team.me), self.root, all),
            _ => unreachable!(),
        }
    }

    fn all_gather(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        let parts = Shares::of(all, team.len);
        match algorithm {
            Ring => ring::all_gather(plan, team, parts),
            RecursiveDoubling => doubling::all_gather(plan, Cube::new(team, 0), parts),
            Bruck => bruck::all_gather(plan, team, parts),
            Bcube => bcube::all_gather(plan, team, parts),
            Direct => direct::all_gather(plan, team, parts),
            _ => unreachable!(),
        }
    }

    fn gather(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        let parts = Shares::of(all, team.len);
        if team.me == self.root {
            plan.keep(parts.at(team.me));
        }
        match algorithm {
            BinomialTree => Tree::new(team, self.root).gather(plan, parts),
            Direct => direct::to_root(plan, team, self.root, Plan::recv, |seat| parts.at(seat)),
            _ => unreachable!(),
        }
    }

    fn scatter(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        let parts = Shares::of(all, team.len);
        match algorithm {
            BinomialTree => Tree::new(team, self.root).scatter(plan, parts),
            Direct => direct::from_root(plan, team, self.root, |seat| parts.at(seat)),
            _ => unreachable!(),
        }
    }

    fn reduce_scatter(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        let parts = Shares::of(all, team.len);
        match algorithm {
            // These two algorithms finish the parts themselves.
            HalvingDoubling => return halving::reduce_scatter(plan, Cube::new(team, 0), parts),
            Ring => return ring::reduce_scatter(plan, team, parts),
            Bruck => bruck::reduce_scatter(plan, team, parts),
            Bcube => bcube::reduce_scatter(plan, team, parts),
            Direct => direct::reduce_scatter(plan, team, parts),
            Pairwise => pairwise::reduce_scatter(plan, team, parts),
            _ => unreachable!(),
        }
        plan.finish(parts.at(team.me), team.len);
    }

    fn all_to_all(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, _: Chunks) {
        let (outgoing, incoming) =
            (Shares::of(0..team.len, team.len), Shares::of(team.len..2 * team.len, team.len));
        match algorithm {
            Direct => direct::all_to_all(plan, team, outgoing, incoming),
            Pairwise => pairwise::all_to_all(plan, team, outgoing, incoming),
            Bruck => bruck::all_to_all(plan, team, outgoing, incoming),
            _ => unreachable!(),
        }
    }

    fn scan(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        match algorithm {
            RecursiveDoubling => doubling::scan(plan, team, all.clone()),
            Ring => chain::scan(plan, team, all.clone()),
            _ => unreachable!(),
        }
        plan.finish(all, team.me + 1);
    }

    fn exclusive_scan(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, all: Chunks) {
        chain::shift(plan, team, all.clone());
        if team.me > 0 {
            let rank_at = |seat| team.rank(seat + 1);
            self.scan(plan, algorithm, Team::new(team.len - 1, team.me - 1, &rank_at), all);
        }
    }

    fn barrier(&self, plan: &mut Plan, algorithm: Algorithm, team: Team, signal: Chunks) {
        match algorithm {
            Dissemination => dissemination::barrier(plan, team, signal),
            BinomialTree => {
                let tree = Tree::new(team, 0);
                tree.fan_in(plan, signal.clone());
                tree.broadcast(plan, signal);
            }
            TwoLevel => two_level::barrier(plan, Position::new(self.topology, team.me), signal),
            _ => unreachable!(),
        }
    }
}

//! The binomial tree: `ranks - 1` messages in `log ranks` steps.
//!
//! The tree spans a [`Cube`] rather than the seats rotated to the root. That way a subtree's parts
//! are consecutive, and the reduction is the same expression for every root.

use std::ops::Range;

use super::cube::Cube;
use super::team::{Shares, Team};
use crate::plan::{Chunks, Plan};

/// One rank's edges in the tree.
pub struct Tree {
    parent: Option<Branch>,
    /// The smallest subtree comes first.
    children: Vec<Branch>,
}

struct Branch {
    peer: usize,
    /// The seats below the edge.
    seats: Range<usize>,
}

impl Tree {
    pub fn new(team: Team, root: usize) -> Self {
        let cube = Cube::new(team, root);
        let alone = |peer, seat| Branch { peer: team.rank(peer), seats: seat..seat + 1 };
        let mut children = Vec::new();
        match cube.twin() {
            Some(twin) if cube.leads() => children.push(alone(twin, twin)),
            Some(twin) => return Self { parent: Some(alone(twin, team.me)), children },
            None => {}
        }
        for dimension in cube.dimensions() {
            let other = cube.across(dimension);
            let edge = |below| Branch { peer: cube.leader(other), seats: cube.subcube(below, dimension) };
            if cube.offset_from_root() >> dimension & 1 == 1 {
                return Self { parent: Some(edge(cube.corner)), children };
            }
            children.push(edge(other));
        }
        Self { parent: None, children }
    }

    /// Leaves the chunks fully reduced at the root.
    pub fn reduce(&self, plan: &mut Plan, chunks: Chunks) {
        self.up(plan, Plan::recv_reduce, |_| chunks.clone());
    }

    pub fn gather(&self, plan: &mut Plan, parts: Shares) {
        self.up(plan, Plan::recv, |seats| parts.span(seats));
    }

    /// Tells the root that every rank has arrived.
    pub fn fan_in(&self, plan: &mut Plan, signal: Chunks) {
        self.up(plan, Plan::recv, |_| signal.clone());
    }

    pub fn broadcast(&self, plan: &mut Plan, chunks: Chunks) {
        self.down(plan, |_| chunks.clone());
    }

    pub fn scatter(&self, plan: &mut Plan, parts: Shares) {
        self.down(plan, |seats| parts.span(seats));
    }

    fn up(&self, plan: &mut Plan, recv: fn(&mut Plan, usize, Chunks), load: impl Fn(Range<usize>) -> Chunks) {
        for child in &self.children {
            recv(plan, child.peer, load(child.seats.clone()));
        }
        if let Some(parent) = &self.parent {
            plan.send(parent.peer, load(parent.seats.clone()));
        }
    }

    fn down(&self, plan: &mut Plan, load: impl Fn(Range<usize>) -> Chunks) {
        if let Some(parent) = &self.parent {
            plan.recv(parent.peer, load(parent.seats.clone()));
        }
        for child in self.children.iter().rev() {
            plan.send(child.peer, load(child.seats.clone()));
        }
    }
}

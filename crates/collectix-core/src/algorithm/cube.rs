//! Any number of seats, folded onto the corners of a hypercube.
//!
//! The seats beyond a power of two are absorbed by pairing up the first ones, as in Rabenseifner and
//! Träff, "More efficient reduction algorithms for non-power-of-two number of processors in
//! message-passing parallel systems", 2004. One seat of each pair leads the corner.
//!
//! Every subcube over the lowest dimensions holds consecutive seats. So all algorithms that reduce
//! within corners and then along ascending dimensions compute one and the same expression, whichever
//! ranks do the work. The reproducible mode rests on this.

use std::ops::Range;

use super::team::Team;
use crate::plan::{Chunks, Plan};

/// A team as a hypercube, as one of its ranks sees it.
#[derive(Clone, Copy)]
pub struct Cube<'a> {
    pub team: Team<'a>,
    /// The corner of the rank that is planning.
    pub corner: usize,
    root: usize,
}

impl<'a> Cube<'a> {
    /// Folds the team so that seat `root` leads its corner.
    pub fn new(team: Team<'a>, root: usize) -> Self {
        let cube = Self { team, corner: 0, root };
        Self { corner: cube.corner_of(team.me), ..cube }
    }

    pub fn dimensions(self) -> Range<u32> {
        0..self.team.len.ilog2()
    }

    pub fn corners(self) -> usize {
        1 << self.team.len.ilog2()
    }

    pub fn corner_of(self, seat: usize) -> usize {
        seat - pairs(self.team.len).min(seat.div_ceil(2))
    }

    /// The seats of consecutive corners.
    pub fn seats(self, corners: Range<usize>) -> Range<usize> {
        first_seat(self.team.len, corners.start)..first_seat(self.team.len, corners.end)
    }

    /// The seats of the subcube that spans the lowest `dimensions` around `corner`.
    pub fn subcube(self, corner: usize, dimensions: u32) -> Range<usize> {
        let first = corner >> dimensions << dimensions;
        self.seats(first..first + (1 << dimensions))
    }

    /// The corner next to mine along `dimension`.
    pub fn across(self, dimension: u32) -> usize {
        self.corner ^ (1 << dimension)
    }

    /// A set bit for each dimension in which my corner differs from the root's.
    pub fn offset_from_root(self) -> usize {
        self.corner ^ self.corner_of(self.root)
    }

    /// The rank that acts for `corner`.
    pub fn leader(self, corner: usize) -> usize {
        let seats = self.subcube(corner, 0);
        self.team.rank(if seats.contains(&self.root) { self.root } else { seats.start })
    }

    /// Whether I act for my corner.
    pub fn leads(self) -> bool {
        self.leader(self.corner) == self.team.rank(self.team.me)
    }

    /// The other seat of my corner, if it has two.
    pub fn twin(self) -> Option<usize> {
        (self.corner < pairs(self.team.len)).then_some(self.team.me ^ 1)
    }

    /// Reduces the chunks within each corner, at its leader.
    pub fn fold(self, plan: &mut Plan, chunks: Chunks) {
        match self.twin() {
            Some(twin) if self.leads() => plan.recv_reduce(self.team.rank(twin), chunks),
            Some(twin) => plan.send(self.team.rank(twin), chunks),
            None => {}
        }
    }

    /// Hands the leader's final chunks to the other seat of its corner.
    pub fn unfold(self, plan: &mut Plan, chunks: Chunks) {
        match self.twin() {
            Some(twin) if self.leads() => plan.send(self.team.rank(twin), chunks),
            Some(twin) => plan.recv(self.team.rank(twin), chunks),
            None => {}
        }
    }
}

/// How many corners have two seats, in a team with so many seats.
fn pairs(seats: usize) -> usize {
    seats - (1 << seats.ilog2())
}

/// The first seat of a corner, in a team with so many seats.
pub fn first_seat(seats: usize, corner: usize) -> usize {
    corner + corner.min(pairs(seats))
}

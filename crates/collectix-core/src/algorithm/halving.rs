//! Recursive halving, and the doubling that undoes it: logarithmic steps with the bytes of a ring.
//!
//! Rabenseifner, "Optimization of collective reduction operations", 2004. Nearest neighbours go
//! first, which keeps the [`Cube`]'s reduction tree and gives the longest messages the shortest way.

use std::ops::Range;

use super::cube::Cube;
use super::team::Shares;
use crate::plan::ExchangeKind::Swap;
use crate::plan::{Chunks, Plan};

/// Reduces a vector of one chunk for each corner, and leaves it with every rank.
pub fn all_reduce(plan: &mut Plan, cube: Cube) {
    cube.fold(plan, 0..cube.corners());
    if cube.leads() {
        halve(plan, cube, |chunks| chunks);
        for dimension in cube.dimensions().rev() {
            let other = cube.across(dimension);
            plan.send_in_exchange(Swap, cube.leader(other), share(cube, cube.corner, dimension + 1));
            plan.recv(cube.leader(other), share(cube, other, dimension + 1));
        }
    }
    cube.unfold(plan, 0..cube.corners());
}

/// Reduces a vector of one chunk for each corner, and gathers it at the cube's root.
pub fn reduce(plan: &mut Plan, cube: Cube) {
    cube.fold(plan, 0..cube.corners());
    if cube.leads() {
        halve(plan, cube, |chunks| chunks);
        for dimension in cube.dimensions().rev() {
            let other = cube.across(dimension);
            if cube.offset_from_root() >> dimension != 0 {
                return plan.send(cube.leader(other), share(cube, cube.corner, dimension + 1));
            }
            plan.recv(cube.leader(other), share(cube, other, dimension + 1));
        }
    }
}

/// Leaves part `me` finished. Halving leaves each corner with the parts of the corner whose number is its own
/// with the bits reversed, so a last step sends them to their owners.
pub fn reduce_scatter(plan: &mut Plan, cube: Cube, parts: Shares) {
    let team = cube.team;
    let mirror = share(cube, cube.corner, cube.dimensions().end);
    cube.fold(plan, parts.span(0..team.len));
    if cube.leads() {
        halve(plan, cube, |corners| parts.span(cube.seats(corners)));
        for seat in cube.seats(mirror.clone()).filter(|&seat| seat != team.me) {
            plan.send(team.rank(seat), parts.at(seat));
        }
    }
    let holder = cube.leader(mirror.start);
    if holder != team.rank(team.me) {
        plan.recv(holder, parts.at(team.me));
    }
}

/// Gives away half of the share along each dimension, and finishes what is left.
fn halve(plan: &mut Plan, cube: Cube, chunks: impl Fn(Range<usize>) -> Chunks) {
    for dimension in cube.dimensions() {
        let other = cube.across(dimension);
        plan.send_in_exchange(Swap, cube.leader(other), chunks(share(cube, other, dimension + 1)));
        plan.recv_reduce(cube.leader(other), chunks(share(cube, cube.corner, dimension + 1)));
    }
    plan.finish(chunks(share(cube, cube.corner, cube.dimensions().end)), cube.team.len);
}

/// The share of `0..corners` that `corner` keeps after some halvings. Each bit of `corner` picks one half.
fn share(cube: Cube, corner: usize, halvings: u32) -> Range<usize> {
    let start = (0..halvings).map(|bit| (corner >> bit & 1) * (cube.corners() >> (bit + 1))).sum();
    start..start + (cube.corners() >> halvings)
}

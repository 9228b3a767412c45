//! Recursive doubling: each step doubles the number of ranks that a rank has heard from.
//!
//! Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH",
//! 2005.

use super::cube::Cube;
use super::team::{Shares, Team};
use crate::plan::ExchangeKind::Swap;
use crate::plan::{Chunks, Plan};

/// Exchanges the whole vector along each dimension. Latency-optimal, at the price of sending and
/// reducing it `log ranks` times.
pub fn all_reduce(plan: &mut Plan, cube: Cube, chunks: Chunks) {
    cube.fold(plan, chunks.clone());
    if cube.leads() {
        for dimension in cube.dimensions() {
            let other = cube.across(dimension);
            plan.send_in_exchange(Swap, cube.leader(other), chunks.clone());
            // Many pairs make this same reduction. Only their corners, and not their ranks, are all in one order.
            plan.recv_reduce_ordered(cube.leader(other), chunks.clone(), other < cube.corner);
        }
        plan.finish(chunks.clone(), cube.team.len);
    }
    cube.unfold(plan, chunks);
}

/// Exchanges all parts gathered so far along each dimension.
pub fn all_gather(plan: &mut Plan, cube: Cube, parts: Shares) {
    if cube.leads() {
        if let Some(twin) = cube.twin() {
            plan.recv(cube.team.rank(twin), parts.at(twin));
        }
        for dimension in cube.dimensions() {
            let other = cube.across(dimension);
            plan.send_in_exchange(Swap, cube.leader(other), parts.span(cube.subcube(cube.corner, dimension)));
            plan.keep(parts.at(cube.team.me));
            plan.recv(cube.leader(other), parts.span(cube.subcube(other, dimension)));
        }
    } else {
        plan.send(cube.leader(cube.corner), parts.at(cube.team.me));
    }
    cube.unfold(plan, parts.span(0..cube.team.len));
}

/// Leaves each rank with the reduction over the seats up to its own.
///
/// Hillis and Steele, "Data parallel algorithms", 1986.
pub fn scan(plan: &mut Plan, team: Team, chunks: Chunks) {
    for distance in team.doubling_distances() {
        if team.me + distance < team.len {
            plan.send(team.rank(team.ahead(distance)), chunks.clone());
        }
        if team.me >= distance {
            plan.recv_reduce(team.rank(team.behind(distance)), chunks.clone());
        }
    }
}

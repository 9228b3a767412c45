//! The ring: each part travels once around, and every link is busy at every step.
//!
//! Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of workstations", 2009.
//!
//! A part belongs to a rank, and not to a seat. So the ranks may sit in any order.

use super::team::{Shares, Team};
use crate::plan::{Chunks, Plan};

/// Leaves this rank's part finished. Bandwidth-optimal, at the price of `ranks - 1` steps.
pub fn reduce_scatter(plan: &mut Plan, ring: Team, parts: Shares) {
    for step in 1..ring.len {
        plan.send(ring.next(), part_behind(ring, parts, step));
        plan.recv_reduce(ring.previous(), part_behind(ring, parts, step + 1));
    }
    plan.finish(part_behind(ring, parts, 0), ring.len);
}

/// Passes on the part that arrived last, starting with this rank's own.
pub fn all_gather(plan: &mut Plan, ring: Team, parts: Shares) {
    for step in 1..ring.len {
        plan.send(ring.next(), part_behind(ring, parts, step - 1));
        if step == 1 {
            plan.keep(part_behind(ring, parts, 0));
        }
        plan.recv(ring.previous(), part_behind(ring, parts, step));
    }
}

/// The part of the rank that sits `distance` before this one.
fn part_behind(ring: Team, parts: Shares, distance: usize) -> Chunks {
    parts.at(ring.rank(ring.behind(distance)))
}

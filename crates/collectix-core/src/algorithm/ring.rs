//! The ring: each part travels once around, and every link is busy at every step.
//!
//! Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of workstations", 2009.

use super::team::{Shares, Team};
use crate::plan::Plan;

/// Leaves part `me` fully reduced. Bandwidth-optimal, at the price of `ranks - 1` steps.
pub fn reduce_scatter(plan: &mut Plan, ring: Team, parts: Shares) {
    for step in 1..ring.len {
        plan.send(ring.next(), parts.at(ring.behind(step)));
        plan.recv_reduce(ring.previous(), parts.at(ring.behind(step + 1)));
    }
}

/// Passes on the part that arrived last, starting with part `me`.
pub fn all_gather(plan: &mut Plan, ring: Team, parts: Shares) {
    for step in 1..ring.len {
        plan.send(ring.next(), parts.at(ring.behind(step - 1)));
        if step == 1 {
            plan.keep(parts.at(ring.me));
        }
        plan.recv(ring.previous(), parts.at(ring.behind(step)));
    }
}

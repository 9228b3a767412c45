//! The dissemination barrier.
//!
//! Hensgen, Finkel and Manber, "Two algorithms for barrier synchronization", 1988.

use super::team::Team;
use crate::plan::{Chunks, Plan};

/// After `k` steps a rank has heard, directly or through others, from the `2^k - 1` seats behind it.
pub fn barrier(plan: &mut Plan, ring: Team, signal: Chunks) {
    for distance in ring.doubling_distances() {
        plan.send(ring.rank(ring.ahead(distance)), signal.clone());
        plan.recv(ring.rank(ring.behind(distance)), signal.clone());
    }
}

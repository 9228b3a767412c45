//! The chain: a ring without its last link. Each rank forwards the vector while it still arrives, so a long one crosses
//! the whole chain in little more than the time of one link.

use super::team::Team;
use crate::plan::{Chunks, Plan};

/// Streams the chunks from `root` to the seat before it.
pub fn broadcast(plan: &mut Plan, chain: Team, root: usize, chunks: Chunks) {
    if chain.me != root {
        plan.recv(chain.previous(), chunks.clone());
    }
    if chain.ahead(1) != root {
        plan.send(chain.next(), chunks);
    }
}

/// Reduces along a chain that starts after seat `last` and ends at it. Each rank is left with the reduction up to
/// its own seat, so `last` has the whole result. If `last` is the final seat, this is a scan.
pub fn reduce(plan: &mut Plan, chain: Team, last: usize, chunks: Chunks) {
    if chain.behind(1) != last {
        plan.recv_reduce(chain.previous(), chunks.clone());
    }
    if chain.me != last {
        plan.send(chain.next(), chunks);
    }
}

/// Leaves each rank with the reduction over the seats up to its own.
pub fn scan(plan: &mut Plan, chain: Team, chunks: Chunks) {
    reduce(plan, chain, chain.len - 1, chunks);
}

/// Moves every contribution up one seat, which turns an exclusive scan into an inclusive one over
/// all seats but the first.
pub fn shift(plan: &mut Plan, chain: Team, chunks: Chunks) {
    if chain.me + 1 < chain.len {
        plan.send(chain.next(), chunks.clone());
    }
    if chain.me > 0 {
        plan.recv_partial(chain.previous(), chunks);
    }
}

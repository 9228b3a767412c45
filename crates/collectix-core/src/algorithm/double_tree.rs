//! Two binary trees under the root, each carrying half of the vector. A rank that forwards in one is
//! a leaf of the other, so it sends no more than it receives, and yet the depth is logarithmic.
//!
//! Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and scan",
//! 2009.

use std::cmp::Ordering;

use super::team::Team;
use crate::plan::Plan;

/// The number of chunks. They alternate between the two trees, and follow each other as in a pipeline.
pub const SLICES: usize = 16;

pub fn broadcast(plan: &mut Plan, team: Team, root: usize) {
    for Hop { slice, peer, to_child, .. } in timetable(team, root) {
        if to_child {
            plan.send(peer, slice..slice + 1);
        } else {
            plan.recv(peer, slice..slice + 1);
        }
    }
}

/// Leaves the vector finished at the root, by running the broadcast backwards.
pub fn reduce(plan: &mut Plan, team: Team, root: usize) {
    if team.len == 1 {
        return plan.finish(0..SLICES, 1);
    }
    for Hop { slice, peer, to_child, .. } in timetable(team, root).into_iter().rev() {
        if to_child {
            plan.recv_reduce(peer, slice..slice + 1);
        } else {
            plan.send(peer, slice..slice + 1);
        }
        if team.me == root {
            plan.finish(slice..slice + 1, team.len);
        }
    }
}

/// The edges of one of the two trees below seat 0, as the seats of parent and child, and the tick at which the first slice
/// crosses. An edge comes before those below it.
pub fn edges_between(seats: usize, tree: usize) -> Vec<(usize, usize, usize)> {
    let nodes = seats - 1;
    let seat_of = |node| if node == ROOT { 0 } else { (node - 1 + tree) % nodes + 1 };
    let (mut edges, mut pending) = (Vec::new(), vec![(ROOT, tree)]);
    while let Some((parent, time)) = pending.pop() {
        for (child, time) in children(parent, nodes).into_iter().zip(time + 1..) {
            edges.extend(child.map(|child| (seat_of(parent), seat_of(child), time)));
            pending.extend(child.map(|child| (child, time)));
        }
    }
    edges
}

/// A slice crossing one of this rank's edges during a broadcast.
struct Hop {
    time: usize,
    slice: usize,
    peer: usize,
    to_child: bool,
}

/// This rank's hops, sorted by a tick that both ends of an edge compute alike. In any other order,
/// two ranks could wait for each other in different trees.
fn timetable(team: Team, root: usize) -> Vec<Hop> {
    let nodes = team.len - 1;
    let mut hops = Vec::new();
    for tree in 0..2 {
        // The second tree is the first moved by one seat, which swaps leaves and inner nodes.
        let rank_of = |node| match node {
            ROOT => team.rank(root),
            _ => team.rank((root + 1 + (node - 1 + tree) % nodes) % team.len),
        };
        let me = match team.distance_from(root) {
            0 => ROOT,
            distance => (distance - 1 + nodes - tree) % nodes + 1,
        };
        for Edge { time, node, to_child } in edges(me, nodes) {
            let hop = |slice| Hop { time: time + slice, slice, peer: rank_of(node), to_child };
            hops.extend((tree..SLICES).step_by(2).map(hop));
        }
    }
    hops.sort_unstable_by_key(|hop| (hop.time, hop.slice));
    hops
}

/// The node above the top of the tree.
const ROOT: usize = 0;

struct Edge {
    /// When the first slice crosses.
    time: usize,
    /// The other end.
    node: usize,
    to_child: bool,
}

/// The edges of node `me` in the search tree over `1..=nodes`, whose leaves are the odd numbers. A
/// node serves its left child one tick after a slice has arrived, and its right child after two.
fn edges(me: usize, nodes: usize) -> impl Iterator<Item = Edge> {
    let (mut parent, mut node, mut time) = (None, ROOT, 0);
    while let Some(side) = [Ordering::Less, Ordering::Greater].iter().position(|&side| me.cmp(&node) == side)
    {
        parent = Some(node);
        node = children(node, nodes)[side].expect("the search ends at a node of the tree");
        time += side + 1;
    }
    let down = children(me, nodes).into_iter().zip(time + 1..);
    let down = down.filter_map(|(child, time)| Some(Edge { time, node: child?, to_child: true }));
    parent.map(|node| Edge { time, node, to_child: false }).into_iter().chain(down)
}

/// A node's height is its number of trailing zeros. If the right child would be out of range, its
/// first left descendant within range takes its place.
fn children(node: usize, nodes: usize) -> [Option<usize>; 2] {
    let height = node.trailing_zeros();
    let left = (node != ROOT && height > 0).then(|| node - (1 << (height - 1)));
    let right = (nodes - node).checked_ilog2().zip(height.checked_sub(1));
    [left, right.map(|(room, below)| node + (1 << room.min(below)))]
}

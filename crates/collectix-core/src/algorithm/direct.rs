//! Direct exchange: nothing is forwarded, so no send waits for a receive and no partial result
//! travels. Each rank starts with its own neighbour, so that no two aim at the same peer at once.

use super::team::{Shares, Team};
use crate::plan::{Chunks, Plan};

/// Leaves part `me` fully reduced.
pub fn reduce_scatter(plan: &mut Plan, team: Team, parts: Shares) {
    for (to, from) in shifts(team) {
        plan.send(team.rank(to), parts.at(to));
        plan.recv_reduce(team.rank(from), parts.at(team.me));
    }
}

pub fn all_gather(plan: &mut Plan, team: Team, parts: Shares) {
    for (to, from) in shifts(team) {
        plan.send(team.rank(to), parts.at(team.me));
        plan.recv(team.rank(from), parts.at(from));
    }
}

pub fn all_to_all(plan: &mut Plan, team: Team, outgoing: Shares, incoming: Shares) {
    plan.copy(outgoing.at(team.me), incoming.at(team.me));
    for (to, from) in shifts(team) {
        plan.send(team.rank(to), outgoing.at(to));
        plan.recv(team.rank(from), incoming.at(from));
    }
}

/// Every other seat sends its `load` to the root, which takes it with `recv`: a reduce or a gather.
pub fn to_root(
    plan: &mut Plan,
    team: Team,
    root: usize,
    recv: fn(&mut Plan, usize, Chunks),
    load: impl Fn(usize) -> Chunks,
) {
    if team.me == root {
        shifts(team).for_each(|(seat, _)| recv(plan, team.rank(seat), load(seat)));
    } else {
        plan.send(team.rank(root), load(team.me));
    }
}

/// The root sends every other seat its `load`: a broadcast or a scatter.
pub fn from_root(plan: &mut Plan, team: Team, root: usize, load: impl Fn(usize) -> Chunks) {
    if team.me == root {
        shifts(team).for_each(|(seat, _)| plan.send(team.rank(seat), load(seat)));
    } else {
        plan.recv(team.rank(root), load(team.me));
    }
}

/// The seats to send to and to receive from, step by step.
fn shifts(team: Team<'_>) -> impl Iterator<Item = (usize, usize)> {
    (1..team.len).map(move |step| (team.ahead(step), team.behind(step)))
}

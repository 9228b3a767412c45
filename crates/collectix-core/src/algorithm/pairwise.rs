//! Pairwise exchange: a round-robin tournament. At each step a rank talks to a single peer in both
//! directions, so a slow rank holds up one other rather than two.

use super::team::{Shares, Team};
use crate::plan::Plan;

/// Leaves part `me` fully reduced.
pub fn reduce_scatter(plan: &mut Plan, team: Team, parts: Shares) {
    for partner in partners(team) {
        plan.send(team.rank(partner), parts.at(partner));
        plan.recv_reduce(team.rank(partner), parts.at(team.me));
    }
}

pub fn all_to_all(plan: &mut Plan, team: Team, outgoing: Shares, incoming: Shares) {
    plan.copy(outgoing.at(team.me), incoming.at(team.me));
    for partner in partners(team) {
        plan.send(team.rank(partner), outgoing.at(partner));
        plan.recv(team.rank(partner), incoming.at(partner));
    }
}

/// Two seats meet at the step that is their sum, modulo the size of the team.
fn partners(team: Team<'_>) -> impl Iterator<Item = usize> {
    (0..team.len).map(move |step| (step + team.len - team.me) % team.len).filter(move |&seat| seat != team.me)
}

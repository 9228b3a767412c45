//! Bcube: halving and doubling in a mixed radix. A seat is a number with one digit for each factor of
//! the team's size, and each stage is a direct exchange among the seats that differ in one digit.
//!
//! Named after the network of Guo et al., "BCube: a high performance, server-centric network
//! architecture for modular data centers", 2009.

use super::direct;
use super::team::{Shares, Team};
use crate::plan::Plan;

/// Leaves part `me` fully reduced.
pub fn reduce_scatter(plan: &mut Plan, team: Team, parts: Shares) {
    for digit in digits(team.len).into_iter().rev() {
        digit.exchange(plan, team, parts, direct::reduce_scatter);
    }
}

pub fn all_gather(plan: &mut Plan, team: Team, parts: Shares) {
    for digit in digits(team.len) {
        digit.exchange(plan, team, parts, direct::all_gather);
    }
}

/// Factors whose product is `seats`. A factor of four is preferred to two factors of two, since it saves a stage
/// for one more message.
pub fn bases(mut seats: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let mut candidates = [4, 2].into_iter().chain((3..=seats.isqrt()).step_by(2));
        let base = candidates.find(|&base| seats.is_multiple_of(base)).unwrap_or(seats);
        seats /= base;
        (base > 1).then_some(base)
    })
}

struct Digit {
    base: usize,
    weight: usize,
}

/// The least significant digit comes first.
fn digits(seats: usize) -> Vec<Digit> {
    let mut weight = 1;
    let digit = |base| {
        let digit = Digit { base, weight };
        weight *= base;
        digit
    };
    bases(seats).map(digit).collect()
}

impl Digit {
    /// Runs `stage` among the seats that differ from mine in this digit alone, over the parts of the
    /// seats that share my higher digits.
    fn exchange(self, plan: &mut Plan, team: Team, parts: Shares, stage: fn(&mut Plan, Team, Shares)) {
        let Self { base, weight } = self;
        let first = team.me - team.me % (base * weight);
        let rank_at = |value| team.rank(first + value * weight + team.me % weight);
        let group = Team::new(base, team.me / weight % base, &rank_at);
        stage(plan, group, Shares::of(parts.span(first..first + base * weight), base));
    }
}

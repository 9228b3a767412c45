//! Doubling distances around a ring: `⌈log ranks⌉` steps on any number of ranks, with no folding.
//!
//! Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for all-to-all communications in
//! multiport message-passing systems", 1997.

use std::ops::Range;

use super::team::{Shares, Team};
use crate::plan::ExchangeKind::Shift;
use crate::plan::{Chunks, Plan};

/// Each rank holds the parts from its own onwards, and doubles their number at each step.
pub fn all_gather(plan: &mut Plan, ring: Team, parts: Shares) {
    for distance in ring.doubling_distances() {
        let (behind, ahead) = (ring.behind(distance), ring.ahead(distance));
        for seats in window(ring, ring.me, distance) {
            plan.send_in_exchange(Shift, ring.rank(behind), parts.span(seats));
        }
        for seats in window(ring, ahead, distance) {
            plan.recv(ring.rank(ahead), parts.span(seats));
        }
    }
}

/// Leaves part `me` fully reduced, by running the all-gather backwards.
pub fn reduce_scatter(plan: &mut Plan, ring: Team, parts: Shares) {
    for distance in ring.doubling_distances().rev() {
        let (behind, ahead) = (ring.behind(distance), ring.ahead(distance));
        for seats in window(ring, ahead, distance) {
            plan.send_in_exchange(Shift, ring.rank(ahead), parts.span(seats));
        }
        for seats in window(ring, ring.me, distance) {
            plan.recv_reduce(ring.rank(behind), parts.span(seats));
        }
    }
}

/// The seats from `first` onwards whose parts cross `distance`: two runs if they wrap around.
fn window(ring: Team, first: usize, distance: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = first + distance.min(ring.len - distance);
    [first..end.min(ring.len), 0..end.saturating_sub(ring.len)].into_iter().filter(|run| !run.is_empty())
}

/// The length of [`all_to_all`]'s vector: input, output, a slot for each part, and two packets.
pub fn all_to_all_chunks(ranks: usize) -> usize {
    3 * ranks + 2 * (ranks / 2)
}

/// Slot `i` holds a part that must travel `i` seats ahead, and takes one hop for each set bit of
/// `i`. All slots that hop together are packed into one message, so parts must be equally long.
pub fn all_to_all(plan: &mut Plan, ring: Team, outgoing: Shares, incoming: Shares) {
    let ranks = ring.len;
    let slots = Shares::of(2 * ranks..3 * ranks, ranks);
    let (outbox, inbox) = (3 * ranks, 3 * ranks + ranks / 2);

    plan.copy(outgoing.span(ring.me..ranks), slots.span(0..ranks - ring.me));
    if ring.me > 0 {
        plan.copy(outgoing.span(0..ring.me), slots.span(ranks - ring.me..ranks));
    }
    for distance in ring.doubling_distances() {
        let hopping = (distance..ranks).step_by(2 * distance);
        let hopping = hopping.map(|first| slots.span(first..ranks.min(first + distance)));
        let len: usize = hopping.clone().map(|run| run.len()).sum();

        packed(hopping.clone(), outbox).for_each(|(run, packet)| plan.copy(run, packet));
        plan.send(ring.rank(ring.ahead(distance)), outbox..outbox + len);
        plan.recv(ring.rank(ring.behind(distance)), inbox..inbox + len);
        packed(hopping, inbox).for_each(|(run, packet)| plan.copy(packet, run));
    }
    for slot in 0..ranks {
        plan.copy(slots.at(slot), incoming.at(ring.behind(slot)));
    }
}

/// Each run, with its place in a packet that begins at chunk `start`.
fn packed(runs: impl Iterator<Item = Chunks>, start: usize) -> impl Iterator<Item = (Chunks, Chunks)> {
    runs.scan(start, |end, run| {
        let start = *end;
        *end += run.len();
        Some((run, start..*end))
    })
}

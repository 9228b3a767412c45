//! Shows that the schedules end even if each link buffers just one segment.
//!
//! Simulating a fixed number of segments would prove too little, since every link along a chain of
//! trailing steps adds a segment of slack. So messages are taken to be endless. A step can then end
//! only by streaming together with the other end of its message and with any step that it trails.
//! A send in an exchange also streams together with the write of the other half. Shorter messages only wait less.
//!
//! Steps that stream in a cycle do make progress, provided that the cycle passes through a link's
//! free segment. A cycle in which data waits for itself never gets here, because it stops the `machine`.

use super::flaw::{Flaw, Position, Violation};
use super::shape::Pairing;
use crate::plan::{Dependency, Schedule};

/// Rank `r` sends in lane `2r` and writes in lane `2r + 1`.
type LaneId = usize;

/// What a step needs of other lanes.
struct Needs {
    /// On the rank's other lane.
    dependency: Dependency,
    /// The other end of its message.
    partner: Option<(LaneId, usize)>,
    /// For a send in an exchange, the rank's write that receives the other half.
    counterpart: Option<usize>,
}

pub fn check(schedules: &[Schedule], pairing: &Pairing) -> Result<(), Flaw> {
    let lanes = lanes(schedules, pairing);
    let mut done = vec![0; lanes.len()];
    let mut busy: Vec<LaneId> = (0..lanes.len()).collect();
    let mut streaming = vec![false; lanes.len()];
    loop {
        busy.retain(|&lane| done[lane] < lanes[lane].len());
        let Some(&first) = busy.first() else { return Ok(()) };

        // Suppose that every lane's current step streams, then strike out those that cannot.
        busy.iter().for_each(|&lane| streaming[lane] = true);
        let mut doubtful = busy.clone();
        while let Some(lane) = doubtful.pop() {
            if !streaming[lane] {
                continue;
            }
            let keeps_up = |(other, step): (LaneId, usize)| {
                done[other] > step || done[other] == step && streaming[other]
            };
            let Needs { dependency, partner, counterpart } = lanes[lane][done[lane]];
            let free = match dependency {
                Dependency::None => true,
                Dependency::After(step) => done[lane ^ 1] > step,
                Dependency::Trailing(step) => keeps_up((lane ^ 1, step)),
            };
            let is_answered = counterpart.is_none_or(|step| keeps_up((lane ^ 1, step)));
            if !(free && is_answered && partner.is_none_or(keeps_up)) {
                streaming[lane] = false;
                doubtful.push(lane ^ 1);
                doubtful.extend(partner.map(|(other, _)| other));
            }
        }

        if !busy.iter().any(|&lane| streaming[lane]) {
            let position = if first % 2 == 0 { Position::Send } else { Position::Write };
            return Err(Violation::Deadlock.at(first / 2, position(done[first])));
        }
        busy.iter().for_each(|&lane| done[lane] += usize::from(std::mem::take(&mut streaming[lane])));
    }
}

fn lanes(schedules: &[Schedule], pairing: &Pairing) -> Vec<Vec<Needs>> {
    let mut lanes = Vec::new();
    for (rank, schedule @ Schedule { sends, writes, .. }) in schedules.iter().enumerate() {
        let sends = sends.iter().zip(&pairing.receiver[rank]).map(|((send, dependency), &step)| Needs {
            dependency: *dependency,
            partner: Some((2 * send.to.peer + 1, step)),
            counterpart: schedule.counterpart(send),
        });
        let writes = writes.iter().zip(&pairing.sender[rank]).map(|((write, dependency), &step)| Needs {
            dependency: *dependency,
            partner: write.message().map(|message| (2 * message.peer, step)),
            counterpart: None,
        });
        lanes.extend([sends.collect(), writes.collect()]);
    }
    lanes
}

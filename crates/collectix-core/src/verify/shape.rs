//! The rules that can be checked without running anything.

use std::collections::VecDeque;

use super::flaw::{Flaw, Position, Violation, require};
use crate::algorithm::{Collective, Problem};
use crate::plan::{Chunks, Place, Region, Schedule, Write};

/// Checks that every step stays within what its rank may touch.
pub fn check_steps(problem: &Problem, schedules: &[Schedule]) -> Result<(), Flaw> {
    let chunks = schedules[0].buffers.chunks;
    for (rank, schedule) in schedules.iter().enumerate() {
        if schedule.buffers != problem.buffers(chunks, rank) {
            return Err(Violation::WrongBuffers.at(rank, Position::Schedule));
        }
        let rules = Rules { problem, rank, schedule };
        for (index, (send, _)) in schedule.sends.iter().enumerate() {
            let checked = rules.peer(send.to.peer).and(rules.region(&send.from));
            checked.map_err(|violation| violation.at(rank, Position::Send(index)))?;
        }
        for (index, (write, _)) in schedule.writes.iter().enumerate() {
            rules.write(write).map_err(|violation| violation.at(rank, Position::Write(index)))?;
        }
    }
    Ok(())
}

struct Rules<'a> {
    problem: &'a Problem<'a>,
    rank: usize,
    schedule: &'a Schedule,
}

impl Rules<'_> {
    fn peer(&self, peer: usize) -> Result<(), Violation> {
        let exists = peer != self.rank && peer < self.problem.topology.ranks();
        require(exists && self.schedule.peers.binary_search(&peer).is_ok(), Violation::Undeclared)
    }

    fn region(&self, Region { place, chunks }: &Region) -> Result<(), Violation> {
        let allocated = match place {
            Place::Input | Place::Output => true,
            Place::Sums => self.schedule.uses_sums,
            Place::Transit => self.schedule.uses_transit,
        };
        require(
            allocated && !chunks.is_empty() && chunks.end <= self.schedule.buffers.chunks,
            Violation::Undeclared,
        )
    }

    fn write(&self, write: &Write) -> Result<(), Violation> {
        let (into, output) = (write.target(), &self.schedule.buffers.output);
        self.region(into)?;
        let writable = match into.place {
            Place::Input => false,
            Place::Output => output.start <= into.chunks.start && into.chunks.end <= output.end,
            Place::Sums | Place::Transit => true,
        };
        require(writable, Violation::ForbiddenWrite)?;
        if let Some(message) = write.message() {
            self.peer(message.peer)?;
        }
        if let Some(from) = write.operand() {
            self.region(from)?;
            let corresponds = correspond(self.problem, (self.rank, &from.chunks), (self.rank, &into.chunks));
            require(corresponds, Violation::ChunksDiffer)?;
        }
        if let Write::Copy { from, into } = write {
            let places = [from.place, into.place];
            let possible =
                !places.contains(&Place::Sums) && places != [Place::Output; 2] && !from.overlaps(into);
            require(possible, Violation::ForbiddenCopy)?;
        }
        Ok(())
    }
}

/// Whether data can move between chunks of two ranks, whatever the lengths of the parts.
fn correspond(problem: &Problem, from: (usize, &Chunks), to: (usize, &Chunks)) -> bool {
    let ranks = problem.topology.ranks();
    let route = |(rank, chunks): (usize, &Chunks)| match chunks.start.checked_sub(ranks) {
        None => (rank, chunks.start),
        Some(source) => (source, rank),
    };
    match problem.collective {
        Collective::AllToAll if problem.uneven => {
            from.1.len() == 1 && to.1.len() == 1 && route(from) == route(to)
        }
        Collective::AllToAll => from.1.len() == to.1.len(),
        _ => from.1 == to.1,
    }
}

/// The two ends of every message, by rank and then by index in the lane.
pub struct Pairing {
    /// For each send, the index of the peer's write that receives it.
    pub receiver: Vec<Vec<usize>>,
    /// For each write that receives, the index of the peer's send.
    pub sender: Vec<Vec<usize>>,
}

/// Matches sends with receives as a first-in, first-out link would.
pub fn pair_messages(problem: &Problem, schedules: &[Schedule]) -> Result<Pairing, Flaw> {
    // The sends to each rank, as (sender, index), in ascending order.
    let mut inboxes = vec![Vec::new(); schedules.len()];
    for (rank, schedule) in schedules.iter().enumerate() {
        for (index, (send, _)) in schedule.sends.iter().enumerate() {
            inboxes[send.to.peer].push((rank, index));
        }
    }
    let mut pairing = Pairing {
        receiver: schedules.iter().map(|schedule| vec![0; schedule.sends.len()]).collect(),
        sender: schedules.iter().map(|schedule| vec![0; schedule.writes.len()]).collect(),
    };
    let mut links = vec![VecDeque::new(); schedules.len()];
    for (rank, schedule) in schedules.iter().enumerate() {
        for &(peer, sent) in &inboxes[rank] {
            links[peer].push_back(sent);
        }
        for (index, (write, _)) in schedule.writes.iter().enumerate() {
            let Some(message) = write.message() else { continue };
            let (peer, here) =
                (message.peer, |violation: Violation| violation.at(rank, Position::Write(index)));
            let sent = links[peer].pop_front().ok_or(Violation::NeverSent(peer)).map_err(here)?;
            let (send, _) = &schedules[peer].sends[sent];
            let corresponds = correspond(problem, (peer, &send.from.chunks), (rank, &write.target().chunks));
            require(send.to.step == message.step, Violation::Misnumbered(peer)).map_err(here)?;
            require(corresponds, Violation::ChunksDiffer).map_err(here)?;
            let can_decode = !(message.is_coded && matches!(write, Write::Recv { .. }));
            require(send.to.is_coded == message.is_coded && can_decode, Violation::CodingDiffers)
                .map_err(here)?;
            pairing.receiver[peer][sent] = index;
            pairing.sender[rank][index] = sent;
        }
        if let Some((peer, &sent)) =
            inboxes[rank].iter().find_map(|&(peer, _)| Some((peer, links[peer].front()?)))
        {
            return Err(Violation::NeverReceived(rank).at(peer, Position::Send(sent)));
        }
    }
    Ok(pairing)
}

//! Runs the schedules on symbols, a whole step at a time and with each send as early as it may go.

use super::flaw::{Flaw, Position, Violation, require};
use super::shape::Pairing;
use super::value::{Forest, Node, Stage, Value};
use crate::algorithm::{Collective, Problem};
use crate::plan::{BufferMap, Place, Region, Schedule, Write};

/// All ranks, after their last step.
pub struct FinalState {
    pub forest: Forest,
    pub ranks: Vec<RankState>,
}

/// The state of one rank.
pub struct RankState {
    pub buffers: BufferMap,
    /// In a barrier, whether each rank is known to have entered. Otherwise empty.
    pub heard: Vec<bool>,
    /// The chunks of each place, allocated on first use.
    memory: [Vec<Option<Value>>; 4],
    /// One entry for each send so far, emptied when it is received.
    sent: Vec<Packet>,
    written: usize,
    /// By chunk: how often it has been sent, and whether its place in the output is lent.
    times_sent: Vec<u32>,
    is_lent: Vec<bool>,
}

#[derive(Default)]
struct Packet {
    values: Vec<Value>,
    heard: Vec<bool>,
}

/// Says whether the send of some index lends its memory.
pub type Lends<'a> = &'a dyn Fn(&Schedule, usize) -> bool;

pub fn run(
    problem: &Problem,
    schedules: &[Schedule],
    pairing: &Pairing,
    lends: Lends,
) -> Result<FinalState, Flaw> {
    let mut forest = Forest::default();
    let start =
        |(rank, schedule): (usize, &Schedule)| RankState::new(problem, rank, &schedule.buffers, &mut forest);
    let ranks = schedules.iter().enumerate().map(start).collect();
    let runnable = (0..schedules.len()).collect();
    let mut machine = Machine { problem, schedules, pairing, lends, forest, ranks, runnable };
    while let Some(rank) = machine.runnable.pop() {
        while machine.try_send(rank)? || machine.try_write(rank)? {}
    }
    // A send waits only for writes, so a rank that is stuck is stuck in a write.
    let Machine { forest, ranks, .. } = machine;
    match (0..ranks.len()).find(|&rank| ranks[rank].written < schedules[rank].writes.len()) {
        Some(rank) => Err(Violation::Deadlock.at(rank, Position::Write(ranks[rank].written))),
        None => Ok(FinalState { forest, ranks }),
    }
}

struct Machine<'a> {
    problem: &'a Problem<'a>,
    schedules: &'a [Schedule],
    pairing: &'a Pairing,
    lends: Lends<'a>,
    forest: Forest,
    ranks: Vec<RankState>,
    runnable: Vec<usize>,
}

impl Machine<'_> {
    fn try_send(&mut self, rank: usize) -> Result<bool, Flaw> {
        let state = &mut self.ranks[rank];
        let index = state.sent.len();
        let next = self.schedules[rank].sends.get(index);
        let Some((send, _)) = next.filter(|(_, dependency)| dependency.steps() <= state.written) else {
            return Ok(false);
        };
        let values = send.from.chunks.clone().map(|chunk| state.read(send.from.place, chunk));
        let mut round = |value: Value| Ok(Value { tree: self.forest.round(value.tree), ..value.partial()? });
        let values = match send.to.is_coded {
            true => values.map(|value| value.and_then(&mut round)).collect::<Result<_, _>>(),
            false => values.collect(),
        };
        let values = values.map_err(|violation| violation.at(rank, Position::Send(index)))?;
        let lends = send.from.place == Place::Output && (self.lends)(&self.schedules[rank], index);
        for chunk in send.from.chunks.clone() {
            state.times_sent[chunk] += 1;
            state.is_lent[chunk] |= lends;
        }
        state.sent.push(Packet { values, heard: state.heard.clone() });
        self.runnable.push(send.to.peer);
        Ok(true)
    }

    fn try_write(&mut self, rank: usize) -> Result<bool, Flaw> {
        let (index, sent) = (self.ranks[rank].written, self.ranks[rank].sent.len());
        let next = self.schedules[rank].writes.get(index);
        let Some((write, _)) = next.filter(|(_, dependency)| dependency.steps() <= sent) else {
            return Ok(false);
        };
        let packet = match write.message() {
            None => Packet::default(),
            Some(message) => match self.ranks[message.peer].sent.get_mut(self.pairing.sender[rank][index]) {
                Some(packet) => std::mem::take(packet),
                None => return Ok(false),
            },
        };
        let into = write.target();
        for (offset, chunk) in into.chunks.clone().enumerate() {
            let value = self.evaluate(rank, write, offset, &packet.values);
            let value = value.and_then(|value| self.check_fits(value, into.place));
            let value = value.and_then(|value| self.end_loan(rank, write, chunk, value));
            let value = value.map_err(|violation| violation.at(rank, Position::Write(index)))?;
            self.ranks[rank].store(into.place, chunk, value);
        }
        let state = &mut self.ranks[rank];
        state.heard.iter_mut().zip(packet.heard).for_each(|(heard, news)| *heard |= news);
        state.written += 1;
        Ok(true)
    }

    /// The value that `write` gives to the chunk at `offset` in its target.
    fn evaluate(
        &mut self,
        rank: usize,
        write: &Write,
        offset: usize,
        incoming: &[Value],
    ) -> Result<Value, Violation> {
        let read = |region: &Region| self.ranks[rank].read(region.place, region.chunks.start + offset);
        match write {
            Write::Recv { .. } => incoming[offset].finished(),
            Write::RecvPartial { .. } => incoming[offset].partial(),
            Write::Copy { from, .. } => read(from),
            Write::Widen { from, .. } => read(from)?.partial(),
            Write::Round { region } => {
                let value = read(region)?.partial()?;
                Ok(Value { tree: self.forest.round(value.tree), ..value })
            }
            Write::Finish { from, contributions, .. } => self.finish(read(from)?, *contributions),
            Write::Premultiply { from, .. } => {
                let value = read(from)?.partial()?;
                let untouched = Node::Leaf { rank: rank as u32, premultiplied: false };
                require(self.forest.node(value.tree) == untouched, Violation::WrongScaling)?;
                Ok(Value { tree: self.forest.leaf(rank, true), ..value })
            }
            Write::RecvReduce { own, incoming_first, finish, .. } => {
                let (own, incoming) = (read(own)?.partial()?, incoming[offset].partial()?);
                require(own.origin == incoming.origin, Violation::ChunksDiffer)?;
                let (left, right) = if *incoming_first { (incoming, own) } else { (own, incoming) };
                let value = Value { tree: self.forest.reduce(left.tree, right.tree), ..own };
                finish.map_or(Ok(value), |contributions| self.finish(value, contributions))
            }
        }
    }

    fn finish(&self, value: Value, claimed: u32) -> Result<Value, Violation> {
        let actual = self.forest.leaves(value.partial()?.tree);
        require(actual == claimed, Violation::WrongCount { actual, claimed })?;
        Ok(Value { stage: Stage::Final, ..value })
    }

    /// Checks that a chunk which is lent has been read before `value` replaces it. That is certain if the value comes
    /// from a peer and holds this rank's contribution, and the loan is the only way in which that has left the rank.
    fn end_loan(
        &mut self,
        rank: usize,
        write: &Write,
        chunk: usize,
        value: Value,
    ) -> Result<Value, Violation> {
        let has_all_contributions = self.forest.leaves(value.tree) as usize == self.ranks.len();
        let state = &mut self.ranks[rank];
        if write.target().place == Place::Output && std::mem::take(&mut state.is_lent[chunk]) {
            let is_received = matches!(write, Write::Recv { .. });
            require(
                is_received && has_all_contributions && state.times_sent[chunk] == 1,
                Violation::ChangesLoan,
            )?;
        }
        Ok(value)
    }

    /// Checks that a value may lie in a place, because the engine infers its type from the place.
    fn check_fits(&self, value: Value, place: Place) -> Result<Value, Violation> {
        match (value.stage, place) {
            (Stage::Final, Place::Sums) => Err(Violation::AlreadyFinished),
            (Stage::Partial, _) if place != Place::Sums && self.problem.arithmetic.widened => {
                Err(Violation::RoundedEarly)
            }
            _ => Ok(value),
        }
    }
}

impl RankState {
    fn new(problem: &Problem, rank: usize, buffers: &BufferMap, forest: &mut Forest) -> Self {
        let tracked = if problem.collective == Collective::Barrier { problem.topology.ranks() } else { 0 };
        let heard = (0..tracked).map(|other| other == rank).collect();
        let mut state = Self {
            buffers: buffers.clone(),
            heard,
            memory: Default::default(),
            sent: Vec::new(),
            written: 0,
            times_sent: vec![0; buffers.chunks],
            is_lent: vec![false; buffers.chunks],
        };
        let place = if buffers.in_place { Place::Output } else { Place::Input };
        let stage = if problem.collective.reduces() { Stage::Contribution } else { Stage::Final };
        let tree = forest.leaf(rank, false);
        for chunk in buffers.input.clone() {
            state.store(place, chunk, Value { origin: chunk as u32, tree, stage });
        }
        state
    }

    pub fn read(&self, place: Place, chunk: usize) -> Result<Value, Violation> {
        self.memory[place as usize].get(chunk).copied().flatten().ok_or(Violation::Uninitialized)
    }

    fn store(&mut self, place: Place, chunk: usize, value: Value) {
        let memory = &mut self.memory[place as usize];
        memory.resize(self.buffers.chunks, None);
        memory[chunk] = Some(value);
    }
}

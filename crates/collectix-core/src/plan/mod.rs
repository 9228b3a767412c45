//! Plans: what one rank sends, receives and reduces during a collective.
//!
//! An algorithm sees one vector cut into numbered chunks, and says which chunks travel where. The
//! plan tracks which memory holds each chunk, so that the same algorithm serves in-place calls,
//! read-only inputs and wide accumulators. Nothing here depends on a buffer's length.

mod schedule;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rangemap::RangeMap;

pub use self::schedule::{Dependency, LaneStep, Schedule};
pub use self::step::{Exchange, ExchangeKind, Message, Place, PlanStep, Region, Send, Write};

/// Consecutive chunks of the vector.
pub type Chunks = Range<usize>;

/// How the caller's buffers map onto the vector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferMap {
    /// The length of the vector. Chunks in neither buffer live in scratch memory.
    pub chunks: usize,
    /// The chunks that hold this rank's contribution at the start.
    pub input: Chunks,
    /// The chunks that must hold the result at the end. No others are written to the caller's memory.
    pub output: Chunks,
    /// One buffer holds the whole vector, and is reached as [`Place::Output`] only.
    pub in_place: bool,
}

/// What the operator needs of a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    /// Partial results are wider than elements, so they cannot live in the caller's buffer.
    pub widened: bool,
    /// Each rank scales its contribution before anything else.
    pub premultiplied: bool,
    /// A codec rounds the messages, which only some algorithms allow for.
    pub compressed: bool,
}

/// One rank's part in a collective, as an algorithm writes it.
///
/// Write the steps as if they ran one after another, and sends never blocked. The methods
/// panic when asked to read a chunk that the rank does not hold, which is a bug in the algorithm.
pub struct Plan {
    rank: usize,
    buffers: BufferMap,
    arithmetic: Arithmetic,
    held: RangeMap<usize, Place>,
    steps: Vec<PlanStep>,
    /// How many of the steps receive a message.
    receives: usize,
}

impl Plan {
    /// Starts the plan of `rank`.
    pub fn new(rank: usize, buffers: BufferMap, arithmetic: Arithmetic) -> Self {
        let input = buffers.input.clone();
        let start = if buffers.in_place { Place::Output } else { Place::Input };
        let mut plan =
            Self { rank, buffers, arithmetic, held: RangeMap::new(), steps: Vec::new(), receives: 0 };
        if !input.is_empty() {
            plan.held.insert(input.clone(), start);
            if arithmetic.premultiplied {
                let into = plan.accumulator(input.clone());
                plan.write(Write::Premultiply { from: start.at(input), into });
            }
        }
        plan
    }

    /// Sends the chunks as they are now, whether a contribution, a partial result or a final one.
    pub fn send(&mut self, peer: usize, chunks: Chunks) {
        self.send_as(Message::with(peer), chunks);
    }

    /// As [`send`](Self::send), in a step in which every rank both sends and receives. The next message that this rank
    /// receives must not depend on this one, because the engine may hold most of this one back until that begins to arrive.
    pub fn send_in_exchange(&mut self, kind: ExchangeKind, peer: usize, chunks: Chunks) {
        let exchange = u16::try_from(self.receives).ok().map(|counterpart| Exchange { kind, counterpart });
        self.send_as(Message { exchange, ..Message::with(peer) }, chunks);
    }

    /// Sends a contribution or a partial result, rounded by the codec. This rank's own copy is not rounded.
    pub fn send_coded(&mut self, peer: usize, chunks: Chunks) {
        self.send_as(Message::coded(peer), chunks);
    }

    /// As [`recv_partial`](Self::recv_partial), for a coded message.
    pub fn recv_coded(&mut self, peer: usize, chunks: Chunks) {
        let into = self.accumulator(chunks);
        self.write(Write::RecvPartial { from: Message::coded(peer), into });
    }

    /// As [`recv_reduce`](Self::recv_reduce), for a coded message.
    pub fn recv_reduce_coded(&mut self, peer: usize, chunks: Chunks) {
        self.reduce_with(Message::coded(peer), chunks, peer < self.rank);
    }

    /// Rounds this rank's partial result as a coded message of it would be rounded.
    pub fn round(&mut self, chunks: Chunks) {
        let region = self.accumulator(chunks);
        self.gather_in(region.clone());
        self.write(Write::Round { region });
    }

    /// Receives final values of the chunks.
    pub fn recv(&mut self, peer: usize, chunks: Chunks) {
        let into = self.destination(chunks);
        self.write(Write::Recv { from: Message::with(peer), into });
    }

    /// Replaces the chunks with a peer's contribution or partial result, to be reduced further.
    pub fn recv_partial(&mut self, peer: usize, chunks: Chunks) {
        let into = self.accumulator(chunks);
        self.write(Write::RecvPartial { from: Message::with(peer), into });
    }

    /// Reduces a peer's chunks with this rank's. The lower rank's operand goes on the left.
    pub fn recv_reduce(&mut self, peer: usize, chunks: Chunks) {
        self.recv_reduce_ordered(peer, chunks, peer < self.rank);
    }

    /// The same, with the peer's operand on the left exactly if `incoming_first` is set.
    pub fn recv_reduce_ordered(&mut self, peer: usize, chunks: Chunks, incoming_first: bool) {
        self.reduce_with(Message::with(peer), chunks, incoming_first);
    }

    /// Declares the chunks fully reduced: an average is divided and a wide accumulator rounded.
    pub fn finish(&mut self, chunks: Chunks, contributions: usize) {
        let contributions = u32::try_from(contributions).expect("ranks are numbered in 32 bits");
        let from = self.unite(chunks.clone());
        let result = self.destination(chunks);
        match self.steps.last_mut() {
            // Finishing within the last reduction saves a pass over the data.
            Some(PlanStep::Write(Write::RecvReduce { into, finish: finish @ None, .. })) if *into == from => {
                self.held.insert(result.chunks.clone(), result.place);
                (*into, *finish) = (result, Some(contributions));
            }
            _ => self.write(Write::Finish { from, into: result, contributions }),
        }
    }

    /// Copies final values to equally long chunks elsewhere in the vector.
    pub fn copy(&mut self, from: Chunks, to: Chunks) {
        let (from, into) = (self.unite(from), self.destination(to));
        self.write(Write::Copy { from, into });
    }

    /// Brings final values into the output now, while the rank would otherwise wait. Whatever is
    /// still elsewhere when the plan ends is brought there then.
    pub fn keep(&mut self, chunks: Chunks) {
        self.gather_in(self.destination(chunks));
    }

    /// Ends the plan and derives its dependencies.
    pub fn schedule(mut self) -> Schedule {
        if !self.buffers.output.is_empty() {
            self.keep(self.buffers.output.clone());
        }
        Schedule::new(self.buffers, self.steps)
    }

    fn send_as(&mut self, to: Message, chunks: Chunks) {
        let from = self.unite(chunks);
        self.steps.push(PlanStep::Send(Send { to, from }));
    }

    fn reduce_with(&mut self, from: Message, chunks: Chunks, incoming_first: bool) {
        let into = self.accumulator(chunks);
        let own = self.unite_in(into.clone());
        self.write(Write::RecvReduce { from, own, into, incoming_first, finish: None });
    }

    fn write(&mut self, write: Write) {
        let into = write.target();
        self.held.insert(into.chunks.clone(), into.place);
        self.receives += usize::from(write.message().is_some());
        self.steps.push(PlanStep::Write(write));
    }

    fn is_output(&self, chunks: &Chunks) -> bool {
        self.buffers.output.start <= chunks.start && chunks.end <= self.buffers.output.end
    }

    fn destination(&self, chunks: Chunks) -> Region {
        if self.is_output(&chunks) { Place::Output } else { Place::Transit }.at(chunks)
    }

    fn accumulator(&self, chunks: Chunks) -> Region {
        let direct = !self.arithmetic.widened && self.is_output(&chunks);
        if direct { Place::Output } else { Place::Sums }.at(chunks)
    }

    fn pieces(&self, chunks: &Chunks) -> Vec<Region> {
        assert!(!chunks.is_empty(), "rank {} plans a step over no chunks", self.rank);
        assert!(self.held.gaps(chunks).next().is_none(), "rank {} does not hold {chunks:?}", self.rank);
        let clip = |held: &Chunks| held.start.max(chunks.start)..held.end.min(chunks.end);
        self.held.overlapping(chunks).map(|(held, place)| place.at(clip(held))).collect()
    }

    /// The one region that holds the chunks, moving them together first if they lie apart.
    fn unite(&mut self, chunks: Chunks) -> Region {
        self.unite_in(self.destination(chunks))
    }

    /// Chunks that lie in different places are moved to `preferred`, unless that would round a partial result.
    fn unite_in(&mut self, preferred: Region) -> Region {
        let region = match self.pieces(&preferred.chunks).as_slice() {
            [whole] => return whole.clone(),
            pieces if pieces.iter().any(|piece| piece.place == Place::Sums) => {
                Place::Sums.at(preferred.chunks)
            }
            _ => preferred,
        };
        self.gather_in(region.clone());
        region
    }

    fn gather_in(&mut self, region: Region) {
        for from in self.pieces(&region.chunks) {
            let into = region.place.at(from.chunks.clone());
            match (from.place, into.place) {
                (here, there) if here == there => {}
                (Place::Sums, _) => panic!("rank {} never finishes {:?}", self.rank, from.chunks),
                (_, Place::Sums) => self.write(Write::Widen { from, into }),
                _ => self.write(Write::Copy { from, into }),
            }
        }
    }
}

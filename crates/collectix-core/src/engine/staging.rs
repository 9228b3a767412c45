//! Memory that the engine cannot reach, such as a GPU's, and that is brought within reach a tile at a time.
//!
//! A tile is what one round of a plan touches. While a round runs, the tiles after it are on their way
//! in and those before it on their way back, so copies overlap the network with no help from any algorithm.

use std::time::Duration;

use super::planner::Program;
use super::{Engine, Finished};
use crate::dtype::DType;
use crate::link::Link;
use crate::operation::{Operation, Staging, Tile, Tiles};
use crate::plan::Chunks;

/// A send or receive is staged in tiles of this size.
const LETTER_TILE: usize = 1 << 20;
/// How long a failed call waits for its copies to end, before it is reported without its memory.
const DRAIN: Duration = Duration::from_millis(600);

impl Tiles for Program {
    fn count(&self) -> usize {
        self.geometry.rounds.count()
    }

    fn tile(&self, round: usize) -> Tile {
        let (buffers, rounds, unit) =
            (&self.schedule.buffers, &self.geometry.rounds, self.geometry.element_size);
        let bytes = |chunks: &Chunks| {
            let (mut ranges, mut offset) = (Vec::new(), 0);
            while !chunks.is_empty() && offset < rounds.len(round, chunks) {
                let span = rounds.span(round, chunks, offset);
                let start = (span.in_vector - rounds.origin(chunks.start)) * unit;
                ranges.push(start..start + span.len * unit);
                offset += span.len;
            }
            ranges
        };
        if !buffers.in_place {
            return Tile {
                input: bytes(&buffers.input),
                output: bytes(&buffers.output),
                writes_output: true,
                holds_bools: self.dtype == DType::Bool,
                ..Tile::default()
            };
        }
        let output = bytes(&(0..buffers.chunks));
        let shifts = (1..self.replicas).map(|replica| replica * self.replica_bytes());
        Tile {
            input: shifts
                .flat_map(|shift| output.iter().map(move |range| range.start + shift..range.end + shift))
                .collect(),
            reads_output: !buffers.input.is_empty(),
            writes_output: !buffers.output.is_empty(),
            is_replicated: self.replicas > 1,
            output,
            ..Tile::default()
        }
    }
}

/// The tiles of a send or receive of so many bytes.
pub(super) struct LetterTiles {
    pub bytes: usize,
    pub is_send: bool,
}

impl LetterTiles {
    /// How many bytes after the first `done` are contiguous and within reach, if any are; or zero once all are
    /// done and in their place.
    pub fn reach(&self, staging: &mut dyn Staging, done: usize) -> Result<Option<usize>, String> {
        let left = self.bytes - done;
        let tile = if left == 0 { self.count() } else { done / LETTER_TILE };
        let staged = staging.stage(self, tile)?;
        let is_ready = if left == 0 { staged.is_complete } else { staged.ready > tile };
        Ok(is_ready.then_some(left.min(LETTER_TILE - done % LETTER_TILE)))
    }
}

impl Tiles for LetterTiles {
    fn count(&self) -> usize {
        self.bytes.div_ceil(LETTER_TILE)
    }

    fn tile(&self, index: usize) -> Tile {
        let ranges =
            Vec::from_iter(std::iter::once(index * LETTER_TILE..self.bytes.min((index + 1) * LETTER_TILE)));
        match self.is_send {
            true => Tile { input: ranges, ..Tile::default() },
            false => Tile { output: ranges, writes_output: true, ..Tile::default() },
        }
    }
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Reports a failed call, once no copy can touch its memory any more.
    pub(super) fn give_up(&mut self, mut call: Finished<M>) {
        if call.operation.cancel() || self.collapse.is_some() {
            self.finished.push(call);
        } else {
            self.draining.push((call, None));
        }
    }

    pub(super) fn review_draining(&mut self) {
        let is_over = |(call, since): &mut (Finished<M>, _)| {
            call.operation.cancel() || self.collapse.is_some() || self.alarm.has_lasted(since, DRAIN)
        };
        self.finished.extend(self.draining.extract_if(.., is_over).map(|(call, _)| call));
    }
}

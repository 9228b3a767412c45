//! Which bytes of the caller's buffers each round of a program touches, for staging device memory.

use super::planner::Program;
use crate::dtype::DType;
use crate::operation::{Tile, Tiles};
use crate::plan::Chunks;

impl Tiles for Program {
    fn count(&self) -> usize {
        self.layout.rounds.count()
    }

    fn tile(&self, round: usize) -> Tile {
        let (buffers, rounds, unit) = (&self.schedule.buffers, &self.layout.rounds, self.layout.element_size);
        let bytes = |chunks: &Chunks| {
            let (mut ranges, mut offset) = (Vec::new(), 0);
            while !chunks.is_empty() && offset < rounds.len(round, chunks) {
                let extent = rounds.extent(round, chunks, offset);
                let start = (extent.in_vector - rounds.origin(chunks.start)) * unit;
                ranges.push(start..start + extent.len * unit);
                offset += extent.len;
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

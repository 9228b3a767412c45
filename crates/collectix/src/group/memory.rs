//! Presents the user's buffers to the engine as bytes.

use std::ops::Range;

use collectix_core::engine::Memory;

use crate::buffer::{bytes, bytes_mut};
use crate::{Buffer, BufferMut};

/// Stands for the buffer that a call does not have.
pub(super) const NOTHING: [u8; 0] = [];

/// An input and an output. An in-place call has only the output.
pub(super) struct Pair<I, O>(pub I, pub O);

impl<I: Source, O: Sink> Memory for Pair<I, O> {
    #[inline]
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (
            input_at.map_or(&[], |at| self.0.read_from(at)),
            output_at.map_or(&mut [], |at| self.1.write_from(at)),
        )
    }
}

pub(super) trait Source {
    /// The contiguous bytes from an offset on.
    fn read_from(&self, at: usize) -> &[u8];
}

pub(super) trait Sink {
    /// The contiguous bytes from an offset on.
    fn write_from(&mut self, at: usize) -> &mut [u8];
}

impl<B: Buffer> Source for B {
    #[inline]
    fn read_from(&self, at: usize) -> &[u8] {
        &bytes(self)[at..]
    }
}

impl<B: BufferMut> Sink for B {
    #[inline]
    fn write_from(&mut self, at: usize) -> &mut [u8] {
        &mut bytes_mut(self)[at..]
    }
}

/// Several buffers seen as one, with no copy.
pub(super) struct Joined<B> {
    pub buffers: Vec<B>,
    pieces: Vec<Piece>,
}

struct Piece {
    /// Its offset in the whole.
    at: usize,
    buffer: usize,
    bytes: Range<usize>,
}

impl<B: Buffer> Joined<B> {
    /// Cuts each buffer into `parts` equal parts, and lays out all first parts, then all second parts.
    pub fn new(buffers: Vec<B>, parts: usize) -> Self {
        let (mut pieces, mut at) = (Vec::new(), 0);
        for part in 0..parts {
            for (buffer, len) in buffers.iter().map(|buffer| bytes(buffer).len() / parts).enumerate() {
                if len > 0 {
                    pieces.push(Piece { at, buffer, bytes: part * len..(part + 1) * len });
                    at += len;
                }
            }
        }
        Self { buffers, pieces }
    }

    fn locate(&self, at: usize) -> Option<(usize, Range<usize>)> {
        let piece = self.pieces[..self.pieces.partition_point(|piece| piece.at <= at)].last()?;
        Some((piece.buffer, piece.bytes.start + (at - piece.at)..piece.bytes.end))
    }
}

impl<B: Buffer> Source for Joined<B> {
    fn read_from(&self, at: usize) -> &[u8] {
        self.locate(at).map_or(&[], |(buffer, range)| &bytes(&self.buffers[buffer])[range])
    }
}

impl<B: BufferMut> Sink for Joined<B> {
    fn write_from(&mut self, at: usize) -> &mut [u8] {
        self.locate(at).map_or(&mut [], |(buffer, range)| &mut bytes_mut(&mut self.buffers[buffer])[range])
    }
}

//! Presents the user's buffers to the engine as bytes.

use std::ops::Range;

use collectix_core::operation::Buffers;

use crate::buffer::{OnDevice, len};
use crate::gpu::{Extent, Extents};
use crate::progress::OwnedBuffers;
use crate::{Buffer, BufferMut};

/// Stands for the buffer that a call does not have.
pub(super) const NOTHING: [u8; 0] = [];

/// An input and an output. An in-place call has only the output.
pub(super) struct Pair<I, O>(pub I, pub O);

impl<I: Buffer, O: Buffer> Pair<Concatenated<I>, Concatenated<O>> {
    /// Joins two lists of buffers, whose buffers are cut into so many parts each.
    pub fn joined(inputs: Vec<I>, outputs: Vec<O>, [input_parts, output_parts]: [usize; 2]) -> Self {
        Self(Concatenated::new(inputs, input_parts), Concatenated::new(outputs, output_parts))
    }
}

impl<I: Source, O: Sink> Buffers for Pair<I, O> {
    #[inline]
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (
            input_at.map_or(&[], |at| self.0.read_from(at)),
            output_at.map_or(&mut [], |at| self.1.write_from(at)),
        )
    }
}

impl<I: Source + Send + 'static, O: Sink + Send + 'static> OwnedBuffers for Pair<I, O> {
    #[inline(always)]
    fn extents(&mut self) -> Extents {
        Extents { input: self.0.readable_extents(), output: self.1.writable_extents(), is_copy: false }
    }
}

pub(super) trait Source {
    fn readable_extents(&self) -> Vec<Extent>;

    /// The contiguous bytes from an offset on.
    fn read_from(&self, at: usize) -> &[u8];
}

pub(super) trait Sink {
    fn writable_extents(&mut self) -> Vec<Extent>;

    /// The contiguous bytes from an offset on.
    fn write_from(&mut self, at: usize) -> &mut [u8];
}

impl<B: Buffer> Source for B {
    #[inline(always)]
    fn readable_extents(&self) -> Vec<Extent> {
        self.elements().device().map_or_else(Vec::new, whole::<B>)
    }

    #[inline]
    fn read_from(&self, at: usize) -> &[u8] {
        &self.elements().host_bytes()[at..]
    }
}

impl<B: BufferMut> Sink for B {
    #[inline(always)]
    fn writable_extents(&mut self) -> Vec<Extent> {
        writable_on_device(self).map_or_else(Vec::new, whole::<B>)
    }

    #[inline]
    fn write_from(&mut self, at: usize) -> &mut [u8] {
        &mut self.elements_mut().host_bytes()[at..]
    }
}

/// Host memory is asked for writing only by the engine, where a panic fails the call and not the caller.
#[inline(always)]
fn writable_on_device(buffer: &mut impl BufferMut) -> Option<OnDevice> {
    buffer.elements().device()?;
    buffer.elements_mut().device()
}

/// The extent of a whole device buffer. Its range has no end, so staging never asks the buffer for host bytes, even if
/// the buffer later changes its length.
fn whole<B: Buffer>(OnDevice { device, address, len }: OnDevice) -> Vec<Extent> {
    let allocated = len * size_of::<B::Element>();
    Vec::from_iter((len > 0).then_some(Extent {
        bytes: 0..usize::MAX,
        device,
        address,
        allocated,
        stride: None,
    }))
}

/// Several buffers seen as one, with no copy.
pub(super) struct Concatenated<B> {
    pub buffers: Vec<B>,
    pieces: Vec<Piece>,
}

struct Piece {
    /// Its offset in the whole.
    at: usize,
    buffer: usize,
    bytes: Range<usize>,
}

impl<B: Buffer> Concatenated<B> {
    /// Cuts each buffer into `parts` equal parts, and lays out all first parts, then all second parts.
    pub fn new(buffers: Vec<B>, parts: usize) -> Self {
        let (mut pieces, mut at) = (Vec::new(), 0);
        for part in 0..parts {
            for (buffer, bytes) in
                buffers.iter().map(|buffer| len(buffer) * size_of::<B::Element>() / parts).enumerate()
            {
                if bytes > 0 {
                    pieces.push(Piece { at, buffer, bytes: part * bytes..(part + 1) * bytes });
                    at += bytes;
                }
            }
        }
        Self { buffers, pieces }
    }

    /// The pieces that lie on a device. `buffers` says where each buffer is.
    fn extents(&self, buffers: &[Option<OnDevice>]) -> Vec<Extent> {
        let extent = |piece: &Piece| {
            let OnDevice { device, address, len } = buffers[piece.buffer].clone()?;
            let allocated = (len * size_of::<B::Element>()).saturating_sub(piece.bytes.start);
            Some(Extent {
                bytes: piece.at..piece.at + piece.bytes.len(),
                device,
                address: address + piece.bytes.start,
                allocated,
                stride: None,
            })
        };
        self.pieces.iter().filter_map(extent).collect()
    }

    fn locate(&self, at: usize) -> Option<(usize, Range<usize>)> {
        let piece = self.pieces[..self.pieces.partition_point(|piece| piece.at <= at)].last()?;
        Some((piece.buffer, piece.bytes.start + (at - piece.at)..piece.bytes.end))
    }
}

impl<B: Buffer> Source for Concatenated<B> {
    fn readable_extents(&self) -> Vec<Extent> {
        self.extents(&Vec::from_iter(self.buffers.iter().map(|buffer| buffer.elements().device())))
    }

    fn read_from(&self, at: usize) -> &[u8] {
        self.locate(at).map_or(&[], |(buffer, range)| &self.buffers[buffer].elements().host_bytes()[range])
    }
}

impl<B: BufferMut> Sink for Concatenated<B> {
    fn writable_extents(&mut self) -> Vec<Extent> {
        let buffers = Vec::from_iter(self.buffers.iter_mut().map(writable_on_device));
        self.extents(&buffers)
    }

    fn write_from(&mut self, at: usize) -> &mut [u8] {
        self.locate(at)
            .map_or(&mut [], |(buffer, range)| &mut self.buffers[buffer].elements_mut().host_bytes()[range])
    }
}

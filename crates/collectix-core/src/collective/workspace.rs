//! The memory that a call works on: the caller's buffers, and scratch.

use crate::call::Call;
use crate::codec::BLOCK;
use crate::layout::Rounds;
use crate::operation::Buffers;
use crate::plan::{Place, Region, Schedule};
use crate::reduce::Form;

/// Where the contiguous rest of a region begins.
#[derive(Clone, Copy)]
pub struct Slice {
    pub place: Place,
    /// In bytes, within the caller's buffer or the scratch.
    at: usize,
    /// In elements.
    pub len: usize,
    /// The size of one element.
    pub unit: usize,
}

impl Slice {
    #[inline]
    pub fn form(&self) -> Form {
        if self.place == Place::Sums { Form::Partial } else { Form::Element }
    }

    /// The same elements of a replica of the output, which lies `shift` bytes further on.
    pub fn in_replica(self, shift: usize) -> Self {
        Self { place: Place::Input, at: self.at + shift, ..self }
    }

    #[inline]
    fn is_scratch(&self) -> bool {
        matches!(self.place, Place::Sums | Place::Transit)
    }
}

/// Where a write stands in memory. A write with no operand has its target for both.
#[derive(Clone, Copy)]
pub struct WriteSlices {
    pub operand: Slice,
    pub target: Slice,
}

/// Maps a schedule's regions to bytes. Scratch holds two rounds, so that one can be received while
/// the last is still being sent.
pub struct BufferLayout {
    pub rounds: Rounds,
    pub element_size: usize,
    pub partial_size: usize,
    pub scratch_bytes: usize,
    input_origin: usize,
    output_origin: usize,
    sums_bytes: usize,
    round_bytes: usize,
}

impl BufferLayout {
    pub fn new(call: &Call, partial_size: usize, schedule: &Schedule, budget_bytes: usize) -> Self {
        let element_size = call.dtype.size();
        let budget = budget_bytes >> partial_size.trailing_zeros();
        let grain = if call.codec().is_some() { BLOCK } else { 1 };
        let rounds = Rounds::new(call.layout.clone(), schedule.buffers.chunks, budget, grain);
        let area = |used: bool, unit: usize| if used { rounds.capacity() * unit } else { 0 };
        let sums_bytes = area(schedule.uses_sums, partial_size);
        let round_bytes = sums_bytes + area(schedule.uses_transit, element_size);
        Self {
            scratch_bytes: round_bytes * rounds.count().min(2),
            element_size,
            partial_size,
            input_origin: rounds.origin(schedule.buffers.input.start),
            output_origin: rounds.origin(schedule.buffers.output.start),
            sums_bytes,
            round_bytes,
            rounds,
        }
    }

    #[inline(always)]
    pub fn slice(&self, region: &Region, round: usize, offset: usize) -> Slice {
        let extent = self.rounds.extent(round, &region.chunks, offset);
        let unit = if region.place == Place::Sums { self.partial_size } else { self.element_size };
        let scratch = round % 2 * self.round_bytes + extent.in_round * unit;
        let at = match region.place {
            Place::Input => (extent.in_vector - self.input_origin) * unit,
            Place::Output => (extent.in_vector - self.output_origin) * unit,
            Place::Sums => scratch,
            Place::Transit => scratch + self.sums_bytes,
        };
        Slice { place: region.place, at, len: extent.len, unit }
    }
}

/// All the memory of one call.
pub struct Workspace<'a> {
    pub buffers: &'a mut dyn Buffers,
    pub scratch: &'a mut [u8],
}

impl Workspace<'_> {
    /// Up to `limit` elements of a slice.
    #[inline(always)]
    pub fn read(&mut self, slice: Slice, limit: usize) -> &[u8] {
        let bytes = match slice.place {
            Place::Input => self.buffers.view(Some(slice.at), None).0,
            Place::Output => self.buffers.view(None, Some(slice.at)).1,
            Place::Sums | Place::Transit => &self.scratch[slice.at..],
        };
        &bytes[..bytes.len().min(slice.len.min(limit) * slice.unit)]
    }

    /// Up to `limit` elements of a slice, which is not in the input.
    #[inline(always)]
    pub fn write(&mut self, slice: Slice, limit: usize) -> &mut [u8] {
        let bytes = if slice.is_scratch() {
            &mut self.scratch[slice.at..]
        } else {
            self.buffers.view(None, Some(slice.at)).1
        };
        let len = bytes.len().min(slice.len.min(limit) * slice.unit);
        &mut bytes[..len]
    }

    /// Equally many elements of two sites, up to `limit`. The source is absent if it is the target.
    #[inline(always)]
    pub fn read_and_write(&mut self, from: Slice, into: Slice, limit: usize) -> (Option<&[u8]>, &mut [u8]) {
        if (from.place, from.at) == (into.place, into.at) {
            return (None, self.write(into, limit));
        }
        let (source, target): (&[u8], &mut [u8]) = match (from.place, into.is_scratch()) {
            (Place::Input, false) => self.buffers.view(Some(from.at), Some(into.at)),
            (Place::Input, true) => (self.buffers.view(Some(from.at), None).0, &mut self.scratch[into.at..]),
            (Place::Output, true) => (self.buffers.view(None, Some(from.at)).1, &mut self.scratch[into.at..]),
            (Place::Output, false) => unreachable!("no plan moves data within the output"),
            (_, false) => (&self.scratch[from.at..], self.buffers.view(None, Some(into.at)).1),
            (_, true) if from.at < into.at => {
                let (source, target) = self.scratch.split_at_mut(into.at);
                (&source[from.at..], target)
            }
            (_, true) => {
                let (target, source) = self.scratch.split_at_mut(from.at);
                (source, &mut target[into.at..])
            }
        };
        let fitting = elements(source.len(), from.unit).min(elements(target.len(), into.unit));
        let len = fitting.min(from.len).min(into.len).min(limit);
        (Some(&source[..len * from.unit]), &mut target[..len * into.unit])
    }
}

/// Divides by an element size, which is a power of two.
#[inline]
pub fn elements(bytes: usize, unit: usize) -> usize {
    bytes >> unit.trailing_zeros()
}

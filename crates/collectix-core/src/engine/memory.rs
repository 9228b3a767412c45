//! The memory that a call works on: the caller's buffers, and scratch.

use crate::call::Call;
use crate::layout::Rounds;
use crate::operation::Buffers;
use crate::plan::{Place, Region, Schedule};
use crate::reduce::Form;

/// Where the contiguous rest of a region begins.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub place: Place,
    /// In bytes, within the caller's buffer or the scratch.
    at: usize,
    /// In elements.
    pub len: usize,
    /// The size of one.
    pub unit: usize,
}

impl Site {
    #[inline]
    pub fn form(&self) -> Form {
        if self.place == Place::Sums { Form::Partial } else { Form::Element }
    }

    /// The same elements of a replica of the output, which lies so many bytes further on.
    pub fn in_replica(self, shift: usize) -> Self {
        Self { place: Place::Input, at: self.at + shift, ..self }
    }

    #[inline]
    fn is_scratch(&self) -> bool {
        matches!(self.place, Place::Sums | Place::Transit)
    }
}

/// Maps a schedule's regions to bytes. Scratch holds two rounds, so that one can be received while
/// the last is still being sent.
pub(super) struct Geometry {
    pub rounds: Rounds,
    pub element_size: usize,
    pub partial_size: usize,
    pub scratch_bytes: usize,
    input_origin: usize,
    output_origin: usize,
    sums_bytes: usize,
    round_bytes: usize,
}

impl Geometry {
    pub fn new(call: &Call, partial_size: usize, schedule: &Schedule, budget_bytes: usize) -> Self {
        let element_size = call.dtype.size();
        let budget = budget_bytes >> partial_size.trailing_zeros();
        let rounds = Rounds::new(call.layout.clone(), schedule.buffers.chunks, budget);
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
    pub fn site(&self, region: &Region, round: usize, offset: usize) -> Site {
        let span = self.rounds.span(round, &region.chunks, offset);
        let unit = if region.place == Place::Sums { self.partial_size } else { self.element_size };
        let scratch = round % 2 * self.round_bytes + span.in_round * unit;
        let at = match region.place {
            Place::Input => (span.in_vector - self.input_origin) * unit,
            Place::Output => (span.in_vector - self.output_origin) * unit,
            Place::Sums => scratch,
            Place::Transit => scratch + self.sums_bytes,
        };
        Site { place: region.place, at, len: span.len, unit }
    }
}

/// Stands for the buffers of a call that has none.
pub(super) struct NoBuffers;

impl Buffers for NoBuffers {
    fn view(&mut self, _: Option<usize>, _: Option<usize>) -> (&[u8], &mut [u8]) {
        (&[], &mut [])
    }
}

/// Every place of one call.
pub(super) struct Space<'a> {
    pub memory: &'a mut dyn Buffers,
    pub scratch: &'a mut [u8],
}

impl Space<'_> {
    /// Up to `limit` elements of a site.
    #[inline(always)]
    pub fn read(&mut self, site: Site, limit: usize) -> &[u8] {
        let bytes = match site.place {
            Place::Input => self.memory.view(Some(site.at), None).0,
            Place::Output => self.memory.view(None, Some(site.at)).1,
            Place::Sums | Place::Transit => &self.scratch[site.at..],
        };
        &bytes[..bytes.len().min(site.len.min(limit) * site.unit)]
    }

    /// Up to `limit` elements of a site, which is not in the input.
    #[inline(always)]
    pub fn write(&mut self, site: Site, limit: usize) -> &mut [u8] {
        let bytes = if site.is_scratch() {
            &mut self.scratch[site.at..]
        } else {
            self.memory.view(None, Some(site.at)).1
        };
        let len = bytes.len().min(site.len.min(limit) * site.unit);
        &mut bytes[..len]
    }

    /// Equally many elements of two sites, up to `limit`. The source is absent if it is the target.
    #[inline(always)]
    pub fn read_and_write(&mut self, from: Site, into: Site, limit: usize) -> (Option<&[u8]>, &mut [u8]) {
        if (from.place, from.at) == (into.place, into.at) {
            return (None, self.write(into, limit));
        }
        let (source, target): (&[u8], &mut [u8]) = match (from.place, into.is_scratch()) {
            (Place::Input, false) => self.memory.view(Some(from.at), Some(into.at)),
            (Place::Input, true) => (self.memory.view(Some(from.at), None).0, &mut self.scratch[into.at..]),
            (Place::Output, true) => (self.memory.view(None, Some(from.at)).1, &mut self.scratch[into.at..]),
            (Place::Output, false) => unreachable!("no plan moves data within the output"),
            (_, false) => (&self.scratch[from.at..], self.memory.view(None, Some(into.at)).1),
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
pub(super) fn elements(bytes: usize, unit: usize) -> usize {
    bytes >> unit.trailing_zeros()
}

//! Where one tile lies in its bounce buffer, and the part of moving it that the host does.
//!
//! A call may mix host and device buffers. The bytes that are on no device are copied by whoever drives the engine,
//! under the rank's lock, so that work is done in bounded pieces.

use std::collections::VecDeque;
use std::ops::Range;

use collectix_core::critical::charge;
use collectix_core::dtype::sanitize_bools;
use collectix_core::link::copy_units;
use collectix_core::operation::{Buffers, Tile};

use super::pool::{BounceBuffer, BudgetShare};
use crate::gpu::{Extent, Extents};

/// A range of the call's input or output, and its offset in the bounce buffer.
#[derive(Clone)]
pub(super) struct Placement {
    pub bytes: Range<usize>,
    pub offset: usize,
}

/// A tile that is being staged. Its bounce buffer holds the input's ranges, and then the output's.
pub(super) struct TileSlot {
    pub tile: Tile,
    pub input: Vec<Placement>,
    pub output: Vec<Placement>,
    input_len: usize,
    /// `None` while a Stream actor has the buffer.
    pub buffer: Option<BounceBuffer>,
    /// What the host has yet to do before the engine may use the tile, and after the engine has used it.
    loads: VecDeque<(HostTask, Placement)>,
    stores: VecDeque<(HostTask, Placement)>,
    _share: BudgetShare,
}

#[derive(Clone, Copy)]
enum HostTask {
    LoadInput,
    LoadOutput,
    /// A kernel may have left any byte in a `bool`, and neither this rank's own input nor what the vendor's library
    /// delivers is checked on its way to the output.
    SanitizeBools,
    StoreOutput,
}

impl TileSlot {
    pub fn new(tile: Tile, extents: &Extents, share: BudgetShare) -> Self {
        let (input, input_len) = lay_out(&tile.input, 0);
        let (output, _) = lay_out(&tile.output, input_len);
        let (mut loads, mut stores) = (VecDeque::new(), VecDeque::new());
        if !tile.is_replicated {
            loads.extend(on_host(&input, &extents.input).map(|part| (HostTask::LoadInput, part)));
        }
        if tile.reads_output {
            loads.extend(on_host(&output, &extents.output).map(|part| (HostTask::LoadOutput, part)));
        }
        if tile.holds_bools && input_len > 0 {
            loads.push_back((HostTask::SanitizeBools, Placement { bytes: 0..input_len, offset: 0 }));
        }
        if tile.writes_output && tile.holds_bools {
            stores.extend(on_host(&output, &extents.output).map(|part| (HostTask::SanitizeBools, part)));
        }
        if tile.writes_output {
            stores.extend(on_host(&output, &extents.output).map(|part| (HostTask::StoreOutput, part)));
        }
        Self { tile, input, output, input_len, buffer: None, loads, stores, _share: share }
    }

    /// Goes on bringing the host's bytes into the bounce buffer. Returns whether the tile is ready for the engine.
    pub fn load(&mut self, copier: &mut HostCopier) -> bool {
        self.buffer.as_mut().is_some_and(|buffer| copier.run(&mut self.loads, buffer.bytes()))
    }

    /// Goes on writing the results to the host's buffers. Returns whether all are written.
    pub fn store(&mut self, copier: &mut HostCopier) -> bool {
        self.buffer.as_mut().is_some_and(|buffer| copier.run(&mut self.stores, buffer.bytes()))
    }

    /// Does what [`Buffers::view`] describes, if either offset lies in this tile.
    pub fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> Option<(&[u8], &mut [u8])> {
        let find = |placements: &[Placement], at: Option<usize>| {
            let at = at?;
            let Placement { bytes, offset } =
                placements.get(placements.partition_point(|p| p.bytes.end <= at))?;
            (bytes.start <= at).then(|| offset + (at - bytes.start)..offset + bytes.len())
        };
        let (input, output) = (find(&self.input, input_at), find(&self.output, output_at));
        let buffer = self.buffer.as_mut().filter(|_| input.is_some() || output.is_some())?;
        let (inputs, outputs) = buffer.bytes().split_at_mut(self.input_len);
        let output = output.map_or(0..0, |range| range.start - self.input_len..range.end - self.input_len);
        Some((&inputs[input.unwrap_or_default()], &mut outputs[output]))
    }
}

/// Does the host's tasks of one call of `stage`, up to a number of bytes.
pub(super) struct HostCopier<'a> {
    /// `None` if the call is only being timed.
    pub buffers: Option<&'a mut dyn Buffers>,
    pub allowance: usize,
}

impl HostCopier<'_> {
    /// Returns whether no task is left.
    fn run(&mut self, tasks: &mut VecDeque<(HostTask, Placement)>, bounce: &mut [u8]) -> bool {
        let Some(buffers) = &mut self.buffers else { return true };
        while let Some((task, Placement { bytes, offset })) = tasks.front_mut().filter(|_| self.allowance > 0)
        {
            let (at, staged) = (Some(bytes.start), &mut bounce[*offset..][..self.allowance.min(bytes.len())]);
            let done = match task {
                HostTask::LoadInput => copy_units(buffers.view(at, None).0, staged, 1),
                HostTask::LoadOutput => copy_units(buffers.view(None, at).1, staged, 1),
                HostTask::StoreOutput => copy_units(staged, buffers.view(None, at).1, 1),
                HostTask::SanitizeBools => {
                    sanitize_bools(staged);
                    staged.len()
                }
            };
            assert!(done > 0, "a buffer has shrunk during a call");
            charge(done);
            (bytes.start, *offset, self.allowance) =
                (bytes.start + done, *offset + done, self.allowance - done);
            if bytes.start == bytes.end {
                tasks.pop_front();
            }
        }
        tasks.is_empty()
    }
}

/// Puts the ranges end to end from `start`, and also returns where they end.
fn lay_out(ranges: &[Range<usize>], start: usize) -> (Vec<Placement>, usize) {
    let mut end = start;
    let placements = ranges.iter().map(|bytes| {
        end += bytes.len();
        Placement { bytes: bytes.clone(), offset: end - bytes.len() }
    });
    (placements.collect(), end)
}

/// The parts of `placements` that lie on no device.
fn on_host<'a>(placements: &'a [Placement], extents: &'a [Extent]) -> impl Iterator<Item = Placement> {
    placements.iter().flat_map(|Placement { bytes, offset }| {
        let on_device = Extent::within(extents, bytes).map(|(_, part)| part);
        let mut at = bytes.start;
        on_device.chain(std::iter::once(bytes.end..bytes.end)).filter_map(move |part| {
            let gap = std::mem::replace(&mut at, part.end)..part.start;
            (!gap.is_empty()).then(|| Placement { offset: offset + (gap.start - bytes.start), bytes: gap })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Input(Vec<u8>);

    impl Buffers for Input {
        fn view(&mut self, input_at: Option<usize>, _: Option<usize>) -> (&[u8], &mut [u8]) {
            (&self.0[input_at.unwrap_or(0)..], &mut [])
        }
    }

    #[test]
    fn the_host_copies_no_more_than_its_allowance_and_resumes_where_it_stopped() {
        let (mut input, mut bounce) = (Input(Vec::from_iter(1..=20)), [0; 10]);
        let (placements, _) = lay_out(&[0..3, 10..17], 0);
        let mut tasks = on_host(&placements, &[]).map(|part| (HostTask::LoadInput, part)).collect();
        let steps = [(); 3].map(|()| {
            let is_done = HostCopier { buffers: Some(&mut input), allowance: 4 }.run(&mut tasks, &mut bounce);
            (is_done, bounce.iter().filter(|&&byte| byte != 0).count())
        });
        assert_eq!(steps, [(false, 4), (false, 8), (true, 10)]);
        assert_eq!(bounce, [1, 2, 3, 11, 12, 13, 14, 15, 16, 17]);
    }
}

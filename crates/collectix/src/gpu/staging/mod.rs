//! Brings device buffers within the engine's reach through pinned windows, a tile at a time.
//!
//! Invariants:
//!
//! - Whoever drives the engine makes no driver call. The caller records an event as it makes its call, and
//!   each device's [`Copier`] does the rest.
//! - A call always gets a window for the tile that it is at, so calls cannot starve each other. Only
//!   working ahead counts against the rank's budget.
//! - While a copy is under way, its window and the caller's buffers belong to the [`Desk`].

mod copier;
mod desk;
mod extent;
mod pool;
mod transfer;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use collectix_core::dtype::sanitize_bools;
use collectix_core::operation::{Buffers, Staged, Tile, Tiles};
use collectix_device::{Device, Direction, Event, Stream};

pub use self::copier::Copier;
pub(crate) use self::desk::{Desk, Duty};
pub(crate) use self::extent::{Extent, Extents};
use self::pool::{Pool, Window};
pub use self::transfer::Transfer;
use self::transfer::{Copy, Leg};
use crate::runtime::worker::dispose;

/// What a rank's calls may hold of pinned memory, beyond each one's current tile.
const BUDGET: usize = 32 << 20;
/// A call works this far ahead, in bytes but within a range of tiles.
const LOOKAHEAD: (usize, Range<usize>) = (8 << 20, 4..16);

/// The pinned bytes that a rank's calls hold.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

/// A share of a budget, given back when dropped.
struct Claim(Budget, usize);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// Some of a buffer's bytes, and where they lie in a window.
struct Piece {
    bytes: Range<usize>,
    at: usize,
}

/// A tile with a window: the input's pieces, and then the output's.
struct Berth {
    input: Vec<Piece>,
    output: Vec<Piece>,
    input_bytes: usize,
    tile: Tile,
    /// Absent while the actor has it.
    window: Option<Window>,
    _claim: Claim,
}

/// Stages the buffers of one call.
pub(crate) struct Stager {
    extents: Extents,
    /// The device whose actor supplies the windows.
    home: Device,
    /// The user's queued work, which must end before any copy starts.
    gates: Vec<Arc<Event>>,
    desk: Arc<Desk>,
    budget: Budget,
    /// From the oldest tile that is not back in its place.
    berths: VecDeque<Berth>,
    /// How many tiles are back, have been sent back, and are or have been within reach.
    retired: usize,
    released: usize,
    ready: usize,
}

impl Stager {
    /// The call will start after what is now queued on `stream`, and on the default streams of the
    /// other devices. There must be an extent.
    pub fn new(extents: Extents, stream: Option<&Stream>, budget: &Budget, desk: Desk) -> Box<Self> {
        let (devices, mut stager) = (extents.devices(), Self::ungated(extents, budget, desk));
        let others = devices.iter().filter(|&device| stream.is_none_or(|stream| stream.device() != device));
        let streams = stream.cloned().into_iter().chain(others.map(Stream::default_of));
        let gates = streams.map(|stream| Event::after(&stream).map(Arc::new)).collect::<Result<_, _>>();
        stager.gates = gates.inspect_err(|error| stager.desk.fail(error.to_string())).unwrap_or_default();
        stager
    }

    /// One that follows no work, and so makes no driver call.
    pub fn ungated(extents: Extents, budget: &Budget, desk: Desk) -> Box<Self> {
        let (home, desk, budget) = (extents.devices().swap_remove(0), Arc::new(desk), budget.clone());
        let (gates, berths) = Default::default();
        Box::new(Self { extents, home, gates, desk, budget, berths, retired: 0, released: 0, ready: 0 })
    }

    pub fn desk(&self) -> &Arc<Desk> {
        &self.desk
    }

    pub fn extents(&self) -> &Extents {
        &self.extents
    }

    /// What gives the desk a duty that ends when the gates have passed.
    pub fn gatekeeper(&self) -> impl FnOnce() + Send + use<> {
        let (desk, device, gates) = (Arc::clone(&self.desk), self.home.clone(), self.gates.clone());
        move || Transfer::across(&desk, Leg { device, copies: Vec::new() }, gates).pass_on()
    }

    /// As [`Staging::stage`](collectix_core::operation::Staging::stage). `host` has the buffers that are not on a device, unless the call is hollow.
    pub fn stage(
        &mut self,
        mut host: Option<&mut dyn Buffers>,
        tiles: &dyn Tiles,
        done: usize,
    ) -> Result<Staged, String> {
        if self.extents.is_copy {
            return self.copy_across();
        }
        let arrivals = self.desk.collect()?;
        let moved = !arrivals.is_empty();
        if moved {
            // They have passed.
            self.gates.clear();
        }
        for (index, window) in arrivals {
            self.berths[index - self.retired].window = Some(window);
        }
        while self.released < done.min(self.ready) {
            self.send_back(&mut host, self.released + 1 == tiles.count());
        }
        while self.retired < self.released && self.berths[0].window.is_some() {
            self.berths.pop_front();
            self.retired += 1;
        }
        while let Some(berth) =
            self.berths.get_mut(self.ready - self.retired).filter(|berth| berth.window.is_some())
        {
            if let Some(host) = &mut host {
                berth.load_from_host(*host, &self.extents);
            }
            tracing::trace!(target: "collectix", rank = self.desk.rank(), tile = self.ready, "tile ready");
            self.ready += 1;
        }
        while self.retired + self.berths.len() < tiles.count()
            && self.fetch(tiles.tile(self.retired + self.berths.len()))
        {}
        Ok(Staged { ready: self.ready, is_complete: self.retired == tiles.count(), moved })
    }

    /// The whole call counts as one tile, which is ready once it has been copied.
    fn copy_across(&mut self) -> Result<Staged, String> {
        if std::mem::replace(&mut self.released, 1) == 0 {
            let mut legs = Vec::new();
            for source in &self.extents.input {
                let bytes = source.bytes.start..source.bytes.end.min(source.bytes.start + source.allocated);
                route(&mut legs, &self.extents.output, &bytes, source.address);
            }
            let copies = legs.into_iter().flat_map(|leg| leg.copies).collect();
            Transfer::across(
                &self.desk,
                Leg { device: self.home.clone(), copies },
                std::mem::take(&mut self.gates),
            )
            .pass_on();
        }
        Ok(if self.desk.is_clear()? {
            Staged::IN_REACH
        } else {
            Staged { ready: 0, is_complete: false, moved: false }
        })
    }

    /// Asks for the next tile, unless the call is far enough ahead.
    fn fetch(&mut self, tile: Tile) -> bool {
        let (input, input_bytes) = lay_out(&tile.input, 0);
        let (output, bytes) = lay_out(&tile.output, input_bytes);
        let size = Pool::size_for(bytes);
        let depth = (LOOKAHEAD.0 / size).clamp(LOOKAHEAD.1.start, LOOKAHEAD.1.end);
        if !self.berths.is_empty()
            && (self.berths.len() >= depth || self.budget.0.load(Relaxed) + size > BUDGET)
        {
            return false;
        }
        self.budget.0.fetch_add(size, Relaxed);

        let mut legs = vec![Leg { device: self.home.clone(), copies: Vec::new() }];
        let inputs = if tile.is_replicated { &self.extents.output } else { &self.extents.input };
        input.iter().for_each(|piece| route(&mut legs, inputs, &piece.bytes, piece.at));
        output
            .iter()
            .filter(|_| tile.reads_output)
            .for_each(|piece| route(&mut legs, &self.extents.output, &piece.bytes, piece.at));
        let index = self.retired + self.berths.len();
        let transfer = Transfer::new(&self.desk, index, Direction::ToHost, legs);
        transfer.into_new_window(size, self.gates.clone()).pass_on();
        let _claim = Claim(self.budget.clone(), size);
        self.berths.push_back(Berth { input, output, input_bytes, tile, window: None, _claim });
        true
    }

    /// Starts the oldest tile within reach on its way back.
    fn send_back(&mut self, host: &mut Option<&mut dyn Buffers>, is_last: bool) {
        let (index, mut legs) = (self.released, Vec::new());
        tracing::trace!(target: "collectix", rank = self.desk.rank(), tile = index, "tile done");
        self.released += 1;
        let berth = &mut self.berths[index - self.retired];
        if berth.tile.writes_output {
            if let Some(host) = host {
                berth.store_to_host(*host, &self.extents);
            }
            let replicas =
                berth.input.iter().filter(|_| berth.tile.is_replicated).zip(berth.output.iter().cycle());
            for (target, source) in berth.output.iter().zip(&berth.output).chain(replicas) {
                route(&mut legs, &self.extents.output, &target.bytes, source.at);
            }
        }
        if let Some(window) = berth.window.take_if(|_| !legs.is_empty()) {
            // One device takes its copies in order, so there the last one stands for all.
            let ends_call = is_last && self.extents.devices().len() == 1;
            Transfer::new(&self.desk, index, Direction::ToDevice, legs).out_of(window, ends_call).pass_on();
        }
    }
}

impl Buffers for Stager {
    /// Both offsets are of one tile.
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let find = |pieces: &[Piece], at: Option<usize>| {
            let at = at?;
            let piece = pieces
                .get(pieces.partition_point(|piece| piece.bytes.end <= at))
                .filter(|piece| piece.bytes.start <= at)?;
            Some(piece.at + (at - piece.bytes.start)..piece.at + piece.bytes.len())
        };
        for berth in self.berths.range_mut(self.released - self.retired..self.ready - self.retired) {
            let (input, output) = (find(&berth.input, input_at), find(&berth.output, output_at));
            if let Some(window) = berth.window.as_mut().filter(|_| input.is_some() || output.is_some()) {
                let (inputs, outputs) = window.bytes().split_at_mut(berth.input_bytes);
                let output = output
                    .map_or(0..0, |range| range.start - berth.input_bytes..range.end - berth.input_bytes);
                return (&inputs[input.unwrap_or_default()], &mut outputs[output]);
            }
        }
        (&[], &mut [])
    }
}

impl Drop for Stager {
    fn drop(&mut self) {
        self.desk.close();
        if !self.gates.is_empty() {
            dispose(std::mem::take(&mut self.gates));
        }
    }
}

impl Berth {
    fn load_from_host(&mut self, host: &mut dyn Buffers, extents: &Extents) {
        let Some(window) = self.window.as_mut().map(Window::bytes) else { return };
        for piece in self.input.iter().filter(|_| !self.tile.is_replicated) {
            piece.on_host(&extents.input, |at, room| copy(host.view(Some(at), None).0, &mut window[room]));
        }
        for piece in self.output.iter().filter(|_| self.tile.reads_output) {
            piece.on_host(&extents.output, |at, room| copy(host.view(None, Some(at)).1, &mut window[room]));
        }
        if self.tile.holds_bools {
            // A kernel may have left any byte, and this rank's own part goes to its output unchecked.
            sanitize_bools(&mut window[..self.input_bytes]);
        }
    }

    fn store_to_host(&mut self, host: &mut dyn Buffers, extents: &Extents) {
        let Some(window) = self.window.as_mut().map(Window::bytes) else { return };
        for piece in &self.output {
            piece.on_host(&extents.output, |at, room| copy(&window[room], host.view(None, Some(at)).1));
        }
    }
}

impl Piece {
    /// Has `copy` move the bytes that are on no device. It is given their offset in the buffers and
    /// their range in the window, and returns how many it moved.
    fn on_host(&self, extents: &[Extent], mut copy: impl FnMut(usize, Range<usize>) -> usize) {
        let in_window = |at: usize| self.at + (at - self.bytes.start);
        let end = self.bytes.end..self.bytes.end;
        let mut at = self.bytes.start;
        for elsewhere in Extent::within(extents, &self.bytes).map(|(_, bytes)| bytes).chain([end]) {
            while at < elsewhere.start {
                let copied = copy(at, in_window(at)..in_window(elsewhere.start));
                assert!(copied > 0, "a buffer has shrunk during a call");
                at += copied;
            }
            at = elsewhere.end;
        }
    }
}

fn copy(source: &[u8], target: &mut [u8]) -> usize {
    collectix_core::link::copy_units(source, target, 1)
}

/// Puts the ranges end to end from `start`, and returns where they end.
fn lay_out(ranges: &[Range<usize>], start: usize) -> (Vec<Piece>, usize) {
    let mut end = start;
    let pieces = ranges.iter().map(|bytes| {
        end += bytes.len();
        Piece { bytes: bytes.clone(), at: end - bytes.len() }
    });
    (pieces.collect(), end)
}

/// Adds the copies between the device parts of `bytes` and the window from `at` on.
fn route(legs: &mut Vec<Leg>, extents: &[Extent], bytes: &Range<usize>, at: usize) {
    for (extent, part) in Extent::within(extents, bytes) {
        assert!(part.end - extent.bytes.start <= extent.allocated, "a buffer has shrunk during a call");
        let address = extent.address + (part.start - extent.bytes.start);
        let copy = Copy { address, in_window: at + (part.start - bytes.start), len: part.len() };
        match legs.iter_mut().find(|leg| leg.device == extent.device) {
            Some(leg) => leg.copies.push(copy),
            None => legs.push(Leg { device: extent.device.clone(), copies: vec![copy] }),
        }
    }
}

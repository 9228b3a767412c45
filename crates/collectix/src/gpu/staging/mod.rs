//! Brings device buffers within the engine's reach through pinned bounce buffers, a tile at a time.
//!
//! A tile is fetched, becomes ready, is used by the engine, is sent back, and retires. Tiles take each of these steps
//! in order.
//!
//! Invariants:
//!
//! - A call always gets a bounce buffer for its current tile, so calls cannot starve each other. Only prefetching is
//!   limited by the rank's budget.
//! - While a copy runs, its request owns the bounce buffer.

mod copier;
mod held;
mod pool;
mod request;
mod slot;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use collectix_core::operation::{Buffers, Staged, Step, Tile, Tiles};
use collectix_device::{Device, DeviceError, Direction, Event, Stream};

pub use self::copier::Copier;
pub(super) use self::held::HeldStager;
pub(super) use self::pool::{BounceBuffer, PinnedBudget, PinnedPool};
pub use self::request::CopyRequest;
use self::slot::{HostCopier, Placement, TileSlot};
use super::extent::Cursor;
use super::tracker::DeviceTracker;
use super::{Extent, Extents};

/// A call prefetches this many bytes, as long as that is within `PREFETCH_TILES`.
const PREFETCH_BYTES: usize = 8 << 20;
const PREFETCH_TILES: RangeInclusive<usize> = 4..=16;

/// Stages the buffers of one call.
pub(super) struct Stager {
    pub extents: Extents,
    /// The device whose actor supplies the bounce buffers. Every fetch visits it first.
    home: Device,
    /// These mark the user's queued work, which must end before any copy starts.
    pub wait_events: Vec<Arc<Event>>,
    tracker: Arc<DeviceTracker>,
    /// The tiles that have been fetched and have not retired.
    slots: VecDeque<TileSlot>,
    /// How many tiles have become ready, been sent back, and retired.
    ready: usize,
    sent_back: usize,
    retired: usize,
    has_tried_prefetch: bool,
}

impl Stager {
    pub fn new(extents: Extents, home: Device, tracker: &Arc<DeviceTracker>) -> Self {
        Self {
            home,
            has_tried_prefetch: false,
            extents,
            wait_events: Vec::new(),
            tracker: Arc::clone(tracker),
            slots: VecDeque::new(),
            ready: 0,
            sent_back: 0,
            retired: 0,
        }
    }

    /// Has the copies wait for what is now queued on `stream`, and on the default streams of the other devices.
    ///
    /// Returns an error only if a stream is capturing a graph. Any other error fails the call when it runs.
    pub fn follow(&mut self, stream: Option<&Stream>) -> Result<(), DeviceError> {
        let devices = self.extents.devices();
        let others = devices.iter().filter(|&device| stream.is_none_or(|stream| stream.device() != device));
        let streams = stream.cloned().into_iter().chain(others.map(Stream::default_of));
        match streams.map(|stream| Event::after(&stream).map(Arc::new)).collect() {
            Ok(events) => self.wait_events = events,
            Err::<_, DeviceError>(error) if error.is_capture() => return Err(error),
            Err(error) => self.tracker.fail(&error),
        }
        Ok(())
    }

    /// Fetches the first tile before the call's turn, unless the call with the `running` extents may change it.
    pub fn prefetch(&mut self, tiles: &dyn Tiles, running: &Extents) {
        if !std::mem::replace(&mut self.has_tried_prefetch, true) && !self.extents.may_read_output_of(running)
        {
            self.fetch(tiles.tile(0));
        }
    }

    /// Takes the bounce buffer of the first tile, which must be ready. The tile goes back to the devices once a request
    /// has returned the buffer to the call's tracker.
    pub fn lend_first_tile(&mut self) -> Option<BounceBuffer> {
        self.slots.front_mut()?.buffer.take()
    }

    /// Moves every tile as far as it can go. The host copies at most [`Step::MAX_BYTES`] in one call of this.
    pub fn stage(
        &mut self,
        host: Option<&mut dyn Buffers>,
        tiles: &dyn Tiles,
        done: usize,
    ) -> Result<Staged, String> {
        if self.extents.is_copy {
            return self.copy_between_devices();
        }
        let completed = self.tracker.take_completed()?;
        let has_copy_ended = !completed.is_empty();
        if has_copy_ended {
            self.wait_events.clear();
        }
        for (tile, buffer) in completed {
            self.slots[tile - self.retired].buffer = Some(buffer);
        }

        let mut copier = HostCopier { buffers: host, allowance: Step::MAX_BYTES };
        while self.sent_back < done.min(self.ready)
            && self.slots[self.sent_back - self.retired].store(&mut copier)
        {
            self.send_back(self.sent_back + 1 == tiles.count());
        }
        while self.retired < self.sent_back && self.slots[0].buffer.is_some() {
            self.slots.pop_front();
            self.retired += 1;
        }
        while self.slots.get_mut(self.ready - self.retired).is_some_and(|slot| slot.load(&mut copier)) {
            tracing::trace!(target: "collectix", rank = self.tracker.gpu.rank, tile = self.ready, "tile ready");
            self.ready += 1;
        }
        while self.fetched() < tiles.count() && self.fetch(tiles.tile(self.fetched())) {}

        // Reporting the host's copies as progress is what brings the engine back for the rest of them.
        let moved = has_copy_ended || copier.allowance < Step::MAX_BYTES;
        let is_complete = self.retired == tiles.count() && self.tracker.is_idle()?;
        Ok(Staged { ready: self.ready, is_complete, moved })
    }

    fn fetched(&self) -> usize {
        self.retired + self.slots.len()
    }

    /// Copies the input straight to the output. The whole call counts as one tile, which is ready once it is copied.
    fn copy_between_devices(&mut self) -> Result<Staged, String> {
        if std::mem::replace(&mut self.sent_back, 1) == 0 {
            let mut request =
                CopyRequest::after(&self.tracker, &self.home, std::mem::take(&mut self.wait_events));
            for source in &self.extents.input {
                let bytes = source.bytes.start..source.bytes.end.min(source.bytes.start + source.allocated);
                request.add(&self.extents.output, &bytes, source.start());
            }
            request.send();
        }
        Ok(if self.tracker.is_idle()? { Staged::IN_REACH } else { Staged::PENDING })
    }

    /// Asks for the next tile, unless the call is far enough ahead. Returns whether it did.
    fn fetch(&mut self, tile: Tile) -> bool {
        let size = PinnedPool::size_for(tile.input.iter().chain(&tile.output).map(|bytes| bytes.len()).sum());
        let depth = (PREFETCH_BYTES / size).clamp(*PREFETCH_TILES.start(), *PREFETCH_TILES.end());
        let budget = &self.tracker.gpu.budget;
        if !self.slots.is_empty() && (self.slots.len() >= depth || !budget.has_room(size)) {
            return false;
        }
        let slot = TileSlot::new(tile, &self.extents, budget.take(size));

        let mut request = CopyRequest::new(&self.tracker, self.fetched(), Direction::ToHost);
        (request.buffer_size, request.wait_events) = (size, self.wait_events.clone());
        request.visit(&self.home);
        let inputs = if slot.tile.is_replicated { &self.extents.output } else { &self.extents.input };
        for input in &slot.input {
            request.add(inputs, &input.bytes, Cursor::contiguous(input.offset));
        }
        for output in slot.output.iter().filter(|_| slot.tile.reads_output) {
            request.add(&self.extents.output, &output.bytes, Cursor::contiguous(output.offset));
        }
        request.send();
        self.slots.push_back(slot);
        true
    }

    /// Starts to copy the results of the oldest ready tile to the devices.
    fn send_back(&mut self, is_last: bool) {
        let (tile, slot) = (self.sent_back, &mut self.slots[self.sent_back - self.retired]);
        tracing::trace!(target: "collectix", rank = self.tracker.gpu.rank, tile, "tile done");
        self.sent_back += 1;
        let replicas = slot.input.iter().filter(|_| slot.tile.is_replicated).zip(slot.output.iter().cycle());
        let results =
            slot.output.iter().zip(&slot.output).chain(replicas).filter(|_| slot.tile.writes_output);
        let is_on_device =
            |(target, _): (&Placement, _)| Extent::within(&self.extents.output, &target.bytes).count() > 0;
        if !results.clone().any(is_on_device) {
            return;
        }
        let mut request = CopyRequest::new(&self.tracker, tile, Direction::ToDevice);
        for (target, source) in results {
            request.add(&self.extents.output, &target.bytes, Cursor::contiguous(source.offset));
        }
        request.buffer = slot.buffer.take();
        // One device runs its copies in order, so all have ended once its last one has.
        request.ends_call = is_last && self.extents.devices().len() == 1;
        request.send();
    }
}

impl Buffers for Stager {
    /// Both offsets must lie in one tile.
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let mut ready = self.slots.range_mut(self.sent_back - self.retired..self.ready - self.retired);
        ready.find_map(|slot| slot.view(input_at, output_at)).unwrap_or((&[], &mut []))
    }
}

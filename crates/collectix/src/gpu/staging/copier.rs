//! Makes the copies of one device: it owns a copy stream for each direction, and the pinned pool.
//!
//! It learns that a copy has ended by querying an event, and never waits for the device. Nor does it make a
//! copy stream wait for the user's work, which would hold up the copies of other calls: it holds the
//! transfer back instead.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use collectix_device::{Device, DeviceError, Direction, Event, Stream};
use tracing::Span;

use super::{Copy, Pool, Transfer, Window};

struct Flight {
    transfer: Transfer,
    event: Arc<Event>,
    _span: Span,
}

#[derive(Default)]
struct Lane {
    /// Made on first use.
    stream: Option<Stream>,
    flights: VecDeque<Flight>,
}

/// The transfers of one device. Its driver polls it until it is idle.
pub struct Copier {
    device: Device,
    pool: Pool,
    gated: Vec<Transfer>,
    to_host: Lane,
    to_device: Lane,
    across: Lane,
}

impl Copier {
    /// One with nothing to do.
    pub fn new(device: Device) -> Self {
        let (pool, gated, to_host, to_device, across) = Default::default();
        Self { device, pool, gated, to_host, to_device, across }
    }

    /// Takes a transfer, which a poll will start.
    pub fn accept(&mut self, transfer: Transfer) {
        self.gated.push(transfer);
    }

    /// Starts the transfers that may start, and passes on those that have landed. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        let waiting = self.gated.len();
        for mut transfer in std::mem::take(&mut self.gated) {
            match transfer.is_gated() {
                _ if transfer.desk().is_doomed() => transfer.end(),
                Ok(true) => self.gated.push(transfer),
                Ok(false) => self.launch(transfer),
                Err(error) => transfer.fail(&error),
            }
        }
        self.to_host.land() | self.to_device.land() | self.across.land() | (self.gated.len() < waiting)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.gated.is_empty()
            && [&self.to_host, &self.to_device, &self.across].iter().all(|lane| lane.flights.is_empty())
    }

    /// Frees the pinned memory that a burst of calls has left.
    pub(crate) fn trim(&self) {
        self.pool.trim();
    }

    fn launch(&mut self, mut transfer: Transfer) {
        if transfer.window.is_none() && transfer.direction != Direction::Across {
            match self.pool.lend(&self.device, transfer.size) {
                Ok(window) => transfer.window = Some(window),
                Err(error) => return transfer.fail(&error),
            }
        }
        let copies = transfer.legs.pop_front().map(|leg| leg.copies).unwrap_or_default();
        if copies.is_empty() {
            return transfer.pass_on();
        }
        let (lane, direction) = match transfer.direction {
            Direction::ToHost => (&mut self.to_host, "to_host"),
            Direction::ToDevice => (&mut self.to_device, "to_device"),
            Direction::Across => (&mut self.across, "across"),
        };
        let (rank, tile) = (transfer.desk().rank(), transfer.tile);
        let _span = tracing::trace_span!(target: "collectix", "copy", rank, tile, direction);
        match lane.enqueue(&self.device, transfer.window.as_mut(), &copies, transfer.direction) {
            Ok(event) => {
                if transfer.ends_call {
                    transfer.desk().note_last_copy(&event);
                }
                lane.flights.push_back(Flight { transfer, event, _span });
            }
            Err(error) => lane.abort(transfer, &error),
        }
    }
}

impl Lane {
    fn enqueue(
        &mut self,
        device: &Device,
        window: Option<&mut Window>,
        copies: &[Copy],
        direction: Direction,
    ) -> Result<Arc<Event>, DeviceError> {
        let stream = self.stream.take().map_or_else(|| Stream::new(device), Ok)?;
        let (stream, pinned) = (self.stream.insert(stream), window.map(|window| &*window.pinned()));
        for &Copy { address, in_window, len } in copies {
            let other = pinned.map_or(with_exposed_provenance_mut(in_window), |pinned| {
                assert!(in_window + len <= pinned.len(), "a tile fits its window");
                pinned.as_mut_ptr().wrapping_add(in_window)
            });
            let device = with_exposed_provenance_mut(address);
            let (target, source) =
                if direction == Direction::ToHost { (other, device) } else { (device, other) };
            // SAFETY: the transfer owns the window, and its desk keeps the device buffer from being freed or
            // returned, until the transfer ends. It ends only after its event or its stream has.
            unsafe { stream.copy(target, source, len, direction)? };
        }
        Event::after(stream).map(Arc::new)
    }

    /// Passes on the transfers whose copies have ended, and returns whether there were any.
    fn land(&mut self) -> bool {
        let before = self.flights.len();
        while let Some(status) = self
            .flights
            .front()
            .map(|flight| flight.event.is_done())
            .filter(|status| !matches!(status, Ok(false)))
        {
            let Some(Flight { transfer, .. }) = self.flights.pop_front() else { break };
            match status {
                Ok(_) => transfer.pass_on(),
                Err(error) => self.abort(transfer, &error),
            }
        }
        self.flights.len() < before
    }

    /// Fails a transfer some of whose copies may have been queued.
    fn abort(&self, transfer: Transfer, error: &DeviceError) {
        // The call and its peers hear first, in case the stream never drains.
        transfer.desk().fail(error.to_string());
        if self.stream.as_ref().is_none_or(Stream::drain) {
            transfer.end();
        } else {
            // Nobody knows whether its copies go on, so its window and buffers are never used again.
            std::mem::forget(transfer);
        }
    }
}

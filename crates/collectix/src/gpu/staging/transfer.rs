//! What a call asks of the stream actors.

use std::collections::VecDeque;
use std::sync::Arc;

use actix::Message;
use collectix_device::{Device, DeviceError, Direction, Event};

use super::{Desk, Duty, Window};

/// Bytes between a device address and an offset in a window. With no window, that is the address of the source.
pub(crate) struct Copy {
    pub address: usize,
    pub in_window: usize,
    pub len: usize,
}

/// One device's share of a transfer.
pub(crate) struct Leg {
    pub device: Device,
    pub copies: Vec<Copy>,
}

/// The copies of one tile in one direction. It goes from actor to actor, and at last to its desk.
///
/// Its addresses must lie in buffers that its desk's call holds.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Transfer {
    duty: Duty,
    pub(super) tile: usize,
    pub(super) direction: Direction,
    pub(super) legs: VecDeque<Leg>,
    pub(super) window: Option<Window>,
    /// The size of the window to get, if it has none.
    pub(super) size: usize,
    gates: Vec<Arc<Event>>,
    pub(super) ends_call: bool,
}

impl Transfer {
    pub(super) fn new(desk: &Arc<Desk>, tile: usize, direction: Direction, legs: Vec<Leg>) -> Self {
        Self {
            duty: Duty::begin(desk),
            tile,
            direction,
            legs: legs.into(),
            window: None,
            size: 0,
            gates: Vec::new(),
            ends_call: false,
        }
    }

    /// It starts once all the gates have passed.
    pub(super) fn into_new_window(self, size: usize, gates: Vec<Arc<Event>>) -> Self {
        Self { size, gates, ..self }
    }

    /// Copies within one device's reach, once all the gates have passed.
    pub(super) fn across(desk: &Arc<Desk>, leg: Leg, gates: Vec<Arc<Event>>) -> Self {
        Self { gates, ..Self::new(desk, 0, Direction::Across, vec![leg]) }
    }

    pub(super) fn out_of(self, window: Window, ends_call: bool) -> Self {
        Self { window: Some(window), ends_call, ..self }
    }

    pub(super) fn desk(&self) -> &Arc<Desk> {
        self.duty.desk()
    }

    /// The device of its next leg, which a transfer that is given to a runtime has.
    pub fn device(&self) -> &Device {
        &self.legs[0].device
    }

    /// Sends it to the copier of its next leg, or ends it if there is none.
    pub(super) fn pass_on(self) {
        if self.legs.is_empty() { self.end() } else { Arc::clone(self.desk()).runtime.copy(self) }
    }

    pub(super) fn end(self) {
        self.duty.end(self.tile, self.window);
    }

    /// Fails its call. No copy of it may be under way.
    pub fn fail(self, error: &dyn ToString) {
        self.duty.fail(error);
    }

    pub(super) fn is_gated(&mut self) -> Result<bool, DeviceError> {
        while let Some(gate) = self.gates.last() {
            if !gate.is_done()? {
                return Ok(true);
            }
            self.gates.pop();
        }
        Ok(false)
    }
}

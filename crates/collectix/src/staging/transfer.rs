//! What a call asks of the stream actors.

use std::collections::VecDeque;
use std::sync::Arc;

use actix::Message;
use collectix_device::{Device, DeviceError, Direction, Event};

use super::{Desk, Window};

/// Bytes between a device address and an offset in a window.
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
pub(crate) struct Transfer {
    pub desk: Arc<Desk>,
    pub tile: usize,
    pub direction: Direction,
    pub legs: VecDeque<Leg>,
    pub window: Option<Window>,
    /// The size of the window to get, if it has none.
    pub size: usize,
    gates: Vec<Arc<Event>>,
    guard: Guard,
    pub ends_call: bool,
}

impl Transfer {
    pub fn new(desk: &Arc<Desk>, tile: usize, direction: Direction, legs: Vec<Leg>) -> Self {
        desk.begin_transfer();
        Self {
            desk: Arc::clone(desk),
            tile,
            direction,
            legs: legs.into(),
            window: None,
            size: 0,
            gates: Vec::new(),
            guard: Guard(Some(Arc::clone(desk))),
            ends_call: false,
        }
    }

    /// It starts once all the gates have passed.
    pub fn into_new_window(self, size: usize, gates: Vec<Arc<Event>>) -> Self {
        Self { size, gates, ..self }
    }

    pub fn out_of(self, window: Window, ends_call: bool) -> Self {
        Self { window: Some(window), ends_call, ..self }
    }

    pub fn end(mut self) {
        self.guard.0 = None;
        self.desk.end_transfer(self.tile, self.window);
    }

    /// No copy of it may be under way.
    pub fn fail(self, error: &dyn ToString) {
        self.desk.fail(error.to_string());
        self.end();
    }

    pub fn is_gated(&mut self) -> Result<bool, DeviceError> {
        while let Some(gate) = self.gates.last() {
            if !gate.is_done()? {
                return Ok(true);
            }
            self.gates.pop();
        }
        Ok(false)
    }
}

/// Fails the call if the transfer is dropped without ending, as it is when an actor dies.
struct Guard(Option<Arc<Desk>>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.iter().for_each(|desk| desk.fail("its stream actor stopped".to_owned()));
    }
}

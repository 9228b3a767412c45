//! Collectives that RCCL or NCCL run. The engine holds the votes, a [`Delegate`] sees one call through, and the
//! stream actor's [`Operator`] makes every call of the library.

mod delegate;
mod operator;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use collectix_device::Device;
use collectix_device::ccl::Library;
use parking_lot::Mutex;

pub(crate) use self::delegate::{Commission, Delegate};
use self::operator::Instruction;
pub(crate) use self::operator::{Operator, Order};
use crate::platform::fork;

/// A member's communicator, once it has one. That ends in good order when this is dropped.
#[derive(Default)]
pub(crate) struct Accord(Mutex<Option<Seat>>);

/// Names a communicator to the actor that owns it.
#[derive(Clone)]
struct Seat {
    key: u64,
    library: &'static Library,
    device: Device,
    /// Of the process that made it.
    generation: usize,
}

impl Seat {
    fn new(library: &'static Library, device: Device) -> Self {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        Self { key: KEYS.fetch_add(1, Relaxed), library, device, generation: fork::generation() }
    }
}

impl Accord {
    pub fn has_communicator(&self) -> bool {
        self.0.lock().is_some()
    }

    fn seat(&self) -> Option<Seat> {
        self.0.lock().clone()
    }

    fn assign(&self, seat: Seat) {
        *self.0.lock() = Some(seat);
    }

    fn end(&self, how: Instruction) {
        if let Some(seat) = self.0.lock().take().filter(|seat| seat.generation == fork::generation()) {
            Order { seat, instruction: how, duty: None }.send();
        }
    }
}

impl Drop for Accord {
    fn drop(&mut self) {
        self.end(Instruction::Close);
    }
}

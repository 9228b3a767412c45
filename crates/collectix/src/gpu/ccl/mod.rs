//! Collectives that RCCL or NCCL run.
//!
//! The engine holds the vote on whether the library runs a call, and a [`CclCall`] takes that call through its steps.
//! Each step is a [`CommRequest`] to the Stream actor, whose [`CommManager`] makes every call of the library.

mod call;
mod manager;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use collectix_device::Device;
use collectix_device::ccl::CclKind;
use parking_lot::Mutex;

pub(super) use self::call::CclCall;
use self::manager::CommCommand;
pub(crate) use self::manager::CommManager;
pub use self::manager::CommRequest;
use super::GpuRuntime;
use crate::platform::fork;

/// A group's communicator on this rank, once it has one. Dropping the last clone closes the communicator.
#[derive(Clone, Default)]
pub(crate) struct CommHandle(Arc<Mutex<Option<CommOwner>>>);

/// Asks for a communicator for the group that a split makes.
pub(crate) struct CommSplit {
    pub color: i32,
    pub key: i32,
    /// Gets the new communicator.
    pub child: CommHandle,
}

/// Names a communicator to the actor that has it.
#[derive(Clone)]
struct CommId {
    key: u64,
    kind: CclKind,
    device: Device,
}

/// Ends a communicator when it is dropped.
struct CommOwner {
    id: CommId,
    runtime: Arc<dyn GpuRuntime>,
    is_aborted: bool,
    /// The fork generation of the process that made the communicator. A forked child must leave it alone.
    generation: usize,
}

impl CommId {
    fn new(kind: CclKind, device: Device) -> Self {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        Self { key: KEYS.fetch_add(1, Relaxed), kind, device }
    }
}

impl CommHandle {
    /// Takes over the communicator that a split has put in `other`, and returns whether there was one.
    pub fn adopt(&self, other: &Self) -> bool {
        let mut own = self.0.lock();
        *own = other.0.lock().take();
        own.is_some()
    }

    fn id(&self) -> Option<CommId> {
        self.0.lock().as_ref().map(|owner| owner.id.clone())
    }

    fn assign(&self, id: CommId, runtime: &Arc<dyn GpuRuntime>) {
        let (runtime, generation) = (Arc::clone(runtime), fork::generation());
        *self.0.lock() = Some(CommOwner { id, runtime, is_aborted: false, generation });
    }

    fn abort(&self) {
        if let Some(mut owner) = self.0.lock().take() {
            owner.is_aborted = true;
        }
    }
}

impl Drop for CommOwner {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            let command = if self.is_aborted { CommCommand::Abort } else { CommCommand::Close };
            self.runtime.send_comm(CommRequest { id: self.id.clone(), command, guard: None });
        }
    }
}

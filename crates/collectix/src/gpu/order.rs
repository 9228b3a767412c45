//! The order in which one device launches the work that waits for other ranks.
//!
//! A kernel of RCCL or NCCL ends only once its peers' kernels have started, and a device need not run two of them side by
//! side. So all devices must launch them in one order, whichever groups they belong to. Each call takes a [`Turn`] when
//! it is made, and launches once all earlier turns have passed. The order belongs to the process, since ranks of several
//! worlds may use one device.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use collectix_device::Device;
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use super::GpuRuntime;
use crate::runtime::threads::PerProcess;

#[derive(Default)]
struct LaunchOrder {
    state: Mutex<OrderState>,
    has_passed: Condvar,
}

#[derive(Default)]
struct OrderState {
    taken: u64,
    /// The turns that have not passed. That of a send or a receive has its rank's runtime, which is woken when it comes.
    waiting: BTreeMap<u64, Option<Arc<dyn GpuRuntime>>>,
    /// How many collectives have a turn, passed or not.
    collectives: usize,
}

/// A call's place in its device's order. The call keeps it until it ends.
pub(super) struct Turn {
    order: Arc<LaunchOrder>,
    number: u64,
    is_collective: bool,
}

impl LaunchOrder {
    fn of(device: &Device) -> Arc<Self> {
        static ORDERS: PerProcess<FxHashMap<Device, Arc<LaunchOrder>>> = PerProcess::new();
        Arc::clone(ORDERS.lock().entry(device.clone()).or_default())
    }

    fn take(self: &Arc<Self>, state: &mut OrderState, runtime: Option<Arc<dyn GpuRuntime>>) -> Arc<Turn> {
        let is_collective = runtime.is_none();
        state.taken += 1;
        state.collectives += usize::from(is_collective);
        state.waiting.insert(state.taken, runtime);
        Arc::new(Turn { order: Arc::clone(self), number: state.taken, is_collective })
    }
}

impl Turn {
    pub fn for_collective(device: &Device) -> Arc<Self> {
        let order = LaunchOrder::of(device);
        order.take(&mut order.state.lock(), None)
    }

    /// A send or a receive has no agreed place among the collectives, so it gets a turn only while the device has none.
    /// Nor may it wait for another rank's transfers, which reserve their devices in the order of another world's ranks.
    pub fn for_transfer(device: &Device, runtime: &Arc<dyn GpuRuntime>) -> Option<Arc<Self>> {
        let order = LaunchOrder::of(device);
        let mut state = order.state.lock();
        let is_free = state.collectives == 0
            && state.waiting.values().flatten().all(|other| Arc::ptr_eq(other, runtime));
        is_free.then(|| order.take(&mut state, Some(Arc::clone(runtime))))
    }

    /// Returns whether all earlier turns have passed, or this one has. If not, it first waits for at most `timeout`.
    pub fn has_come(&self, timeout: Duration) -> bool {
        let has_come = |state: &OrderState| {
            state.waiting.range(..self.number).next().is_none() || !state.waiting.contains_key(&self.number)
        };
        let mut state = self.order.state.lock();
        if !has_come(&state) && !timeout.is_zero() {
            self.order.has_passed.wait_for(&mut state, timeout);
        }
        has_come(&state)
    }

    /// Lets later calls launch, because this one has launched or never will.
    pub fn pass(&self) {
        let mut state = self.order.state.lock();
        if state.waiting.remove(&self.number).is_some() {
            self.order.has_passed.notify_all();
            state.waiting.values().take(1).flatten().for_each(|runtime| runtime.wake_scheduler());
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.pass();
        self.order.state.lock().collectives -= usize::from(self.is_collective);
    }
}

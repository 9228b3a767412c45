//! What one member of a group keeps for that group's calls on devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collectix_device::Device;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::ccl::PairComm;
use super::launcher::Launcher;

/// A group's launchers and communicators on this rank. They end with the last clone, which each call has.
#[derive(Clone, Default)]
pub(crate) struct GroupDevices(Arc<Shared>);

#[derive(Default)]
struct Shared {
    may_have_communicator: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    launchers: FxHashMap<Device, Launcher>,
    /// The launcher that has the communicator of all members.
    communicator: Option<Launcher>,
    /// The device of the latest call that could have made that communicator.
    expected: Option<Device>,
    /// The members have found that they cannot form a communicator.
    is_declined: bool,
    /// By the peer's world rank.
    pairs: FxHashMap<usize, Arc<PairComm>>,
}

impl GroupDevices {
    /// Whether the group may have a communicator by the time that a call which is made now runs.
    #[inline]
    pub fn may_have_communicator(&self) -> bool {
        self.0.may_have_communicator.load(Relaxed)
    }

    pub fn has_communicator(&self) -> bool {
        self.communicator().is_some()
    }

    /// Notes a call on `device` that may lead to a communicator.
    pub(super) fn expect_communicator(&self, device: &Device) {
        let mut state = self.0.state.lock();
        if !state.is_declined {
            state.expected = Some(device.clone());
            self.0.may_have_communicator.store(true, Relaxed);
        }
    }

    pub(super) fn decline_communicator(&self) {
        let mut state = self.0.state.lock();
        (state.is_declined, state.expected) = (true, None);
        self.0.may_have_communicator.store(false, Relaxed);
    }

    /// The device that has the communicator, or is likely to get it.
    pub(super) fn communicator_device(&self) -> Option<Device> {
        let state = self.0.state.lock();
        state.communicator.as_ref().map(Launcher::device).or(state.expected.as_ref()).cloned()
    }

    pub(super) fn communicator(&self) -> Option<Launcher> {
        self.0.state.lock().communicator.clone()
    }

    pub(super) fn set_communicator(&self, launcher: Launcher) {
        self.0.state.lock().communicator = Some(launcher);
    }

    /// The launcher of the group's collectives on a device, which is started on first use.
    pub(super) fn launcher(&self, device: &Device) -> Launcher {
        self.0.state.lock().launchers.entry(device.clone()).or_insert_with(|| Launcher::start(device)).clone()
    }

    pub(super) fn pair(&self, peer: usize, new: impl FnOnce() -> PairComm) -> Arc<PairComm> {
        Arc::clone(self.0.state.lock().pairs.entry(peer).or_insert_with(|| Arc::new(new())))
    }
}

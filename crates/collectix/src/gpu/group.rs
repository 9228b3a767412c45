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

    /// Notes a call that may lead to a communicator. Returns false if the group will never have one.
    pub(super) fn expect_communicator(&self) -> bool {
        let state = self.0.state.lock();
        self.0.may_have_communicator.store(!state.is_declined, Relaxed);
        !state.is_declined
    }

    pub(super) fn decline_communicator(&self) {
        self.0.state.lock().is_declined = true;
        self.expect_communicator();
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

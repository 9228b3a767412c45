//! All that one call has on the device side.

use std::sync::Arc;

use collectix_core::call::{Call, Options};
use collectix_core::operation::{Buffers, Offload, Staged, Tiles};
use collectix_core::roster::Roster;
use collectix_device::Stream;

use super::ccl::CclCall;
use super::staging::Stager;
use super::tracker::DeviceTracker;
use super::{CommHandle, CommSplit, Extents, GpuContext, LastCopy};

/// The staging of a call's device buffers, its offload to the vendor's library, or both.
pub(crate) struct DeviceCall {
    tracker: Arc<DeviceTracker>,
    stager: Option<Stager>,
    ccl: Option<CclCall>,
}

/// A collective and its group, from which it is decided whether the vendor's library could run the call.
pub(crate) struct GroupCall<'a> {
    pub call: &'a Call,
    pub options: &'a Options,
    pub roster: &'a Arc<Roster>,
    pub comm: &'a CommHandle,
}

impl DeviceCall {
    /// Prepares a call on device buffers. There must be at least one extent.
    ///
    /// The call will start after the work that is now queued on `after`, and on the default streams of its other
    /// devices. The events that mark that work are recorded here, so the caller must not hold the rank's lock.
    #[inline(never)]
    pub fn new(
        gpu: &GpuContext,
        extents: Extents,
        after: Option<&Stream>,
        collective: Option<GroupCall>,
    ) -> Box<Self> {
        let tracker = DeviceTracker::new(gpu);
        let mut stager = Stager::new(extents, &tracker);
        stager.follow(after);
        let ccl = collective.and_then(|collective| CclCall::run(collective, &stager, &tracker));
        Box::new(Self { tracker, stager: Some(stager), ccl })
    }

    /// Prepares to split a group's communicator, if it has one, along with the group.
    #[inline(never)]
    pub fn split(gpu: &GpuContext, collective: GroupCall, split: CommSplit) -> Box<Self> {
        let tracker = DeviceTracker::new(gpu);
        let ccl = CclCall::split(collective, split, &tracker);
        Box::new(Self { tracker, stager: None, ccl: Some(ccl) })
    }

    /// Prepares a peer's access to this rank's device memory. It follows no work, so this makes no driver call.
    pub fn for_peer(gpu: &GpuContext, extents: Extents) -> Self {
        let tracker = DeviceTracker::new(gpu);
        Self { stager: Some(Stager::new(extents, &tracker)), tracker, ccl: None }
    }

    /// Whether the call has buffers on a device.
    pub fn is_staged(&self) -> bool {
        self.stager.is_some()
    }

    /// Lets the caller wait for the call's last copy, if it stages any buffer.
    pub fn last_copy(&self) -> Option<LastCopy> {
        self.is_staged().then(|| LastCopy(Arc::clone(&self.tracker)))
    }

    /// The staged tiles, which the engine sees in place of the caller's buffers.
    pub fn tiles(&mut self) -> Option<&mut dyn Buffers> {
        Some(self.stager.as_mut()?)
    }

    /// Does what [`Staging::stage`](collectix_core::operation::Staging::stage) describes. `host` has the buffers that
    /// are not on a device, unless the call is only being timed.
    pub fn stage(
        &mut self,
        host: Option<&mut dyn Buffers>,
        tiles: &dyn Tiles,
        done: usize,
    ) -> Result<Staged, String> {
        self.stager.as_mut().map_or(Ok(Staged::IN_REACH), |stager| stager.stage(host, tiles, done))
    }

    pub fn offload(&mut self) -> Option<&mut dyn Offload> {
        Some(self.ccl.as_mut().filter(|ccl| !ccl.lacks_library())?)
    }

    /// Stops the work of a call that has failed. Returns whether the device has let go of the buffers.
    pub fn cancel(&mut self) -> bool {
        self.ccl.iter().for_each(CclCall::abort);
        self.tracker.cancel() || !self.is_staged()
    }

    /// Gives back the buffers of a call that has ended. If a copy may still touch them they are kept instead, and
    /// freed once it has ended.
    pub fn release<B: Send + 'static>(&self, buffers: B) -> Option<B> {
        if self.tracker.cancel() || !self.is_staged() {
            return Some(buffers);
        }
        self.tracker.keep_alive(buffers);
        None
    }
}

impl Drop for DeviceCall {
    fn drop(&mut self) {
        self.tracker.close();
    }
}

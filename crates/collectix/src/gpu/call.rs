//! All that one call has on the device side.

use std::sync::Arc;

use collectix_core::operation::{Buffers, Offload, Staged, Tiles};

use super::ccl::Delegate;
use super::staging::{Desk, Stager};

/// The staging of a call's device buffers, its offload to the vendor's library, or both.
pub(crate) struct DeviceCall {
    stager: Option<Box<Stager>>,
    delegate: Option<Box<Delegate>>,
}

impl DeviceCall {
    /// Returns `None` for a call that has nothing to do with a device.
    #[inline]
    pub fn new(stager: Option<Box<Stager>>, delegate: Option<Box<Delegate>>) -> Option<Box<Self>> {
        (stager.is_some() || delegate.is_some()).then(|| Box::new(Self { stager, delegate }))
    }

    /// What tracks the call's copies, if it stages any buffer.
    pub fn tracker(&self) -> Option<&Arc<Desk>> {
        self.stager.as_ref().map(|stager| stager.desk())
    }

    /// The staged tiles, which the engine sees in place of the caller's buffers.
    pub fn tiles(&mut self) -> Option<&mut dyn Buffers> {
        Some(self.stager.as_deref_mut()?)
    }

    /// `host` has the buffers that are not on a device, unless the call is only being timed.
    pub fn stage(
        &mut self,
        host: Option<&mut dyn Buffers>,
        tiles: &dyn Tiles,
        done: usize,
    ) -> Result<Staged, String> {
        self.stager.as_mut().map_or(Ok(Staged::IN_REACH), |stager| stager.stage(host, tiles, done))
    }

    pub fn offload(&mut self) -> Option<&mut dyn Offload> {
        Some(self.delegate.as_deref_mut()?)
    }

    /// Stops the work of a call that has failed. Returns whether the device has let go of the buffers.
    pub fn cancel(&mut self) -> bool {
        self.delegate.iter().for_each(|delegate| delegate.abort());
        self.tracker().is_none_or(|tracker| tracker.cancel())
    }

    /// Gives the buffers of a call that has ended back, unless a copy that will not end may still touch them.
    pub fn release<B: Send + 'static>(self, buffers: B) -> Option<B> {
        match self.tracker() {
            Some(tracker) if !tracker.cancel() => {
                tracker.adopt(buffers);
                None
            }
            _ => Some(buffers),
        }
    }
}

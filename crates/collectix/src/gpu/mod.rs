//! Calls on device memory, which are staged through pinned host memory or offloaded to RCCL or NCCL.
//!
//! A rank has one [`GpuContext`], a group one [`GroupDevices`], and a call one [`DeviceCall`].
//!
//! Invariants:
//!
//! - Whoever drives the engine makes no driver call, and nothing here makes one when it is dropped. The caller
//!   records an event as it makes its call. Each device's Stream actor and each group's launchers do the rest.
//! - A call's buffers are neither freed nor returned while a copy or a kernel may still touch them.
//! - Device work that waits for other ranks is launched in the [order] of the calls, across all groups. The Stream
//!   actor's streams never wait for anything, so its copies get through whatever is launched.

mod call;
mod ccl;
mod extent;
mod group;
mod launcher;
mod order;
mod paths;
mod staging;
mod tracker;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::call::{DeviceCall, GroupCall};
pub(crate) use self::extent::{Extent, Extents, Stride};
pub(crate) use self::group::GroupDevices;
use self::paths::PathMeters;
use self::staging::PinnedBudget;
pub use self::staging::{Copier, CopyRequest};
pub use self::tracker::DeviceEnd;
use crate::runtime::Runtime;

/// A pool of pinned memory is trimmed once its owner has been idle for this long.
pub(crate) const TRIM_AFTER: Duration = Duration::from_secs(1);
/// The longest pause between two queries of a device, which is the tick of tokio's timer.
pub(crate) const LONG_PAUSE: Duration = Duration::from_millis(1);

/// How long to pause before querying a device again, when nothing has moved there for this long.
pub(crate) fn poll_pause(stalled_for: Duration) -> Duration {
    match stalled_for.as_micros() {
        ..50 => Duration::ZERO,
        50..5000 => Duration::from_micros(50),
        _ => LONG_PAUSE,
    }
}

/// A runtime that can also reach the Stream actor of each device.
pub trait GpuRuntime: Runtime {
    /// Passes a request to the [`Copier`] of its device, which must take its requests in the order in which they were
    /// sent. This is called under the rank's lock.
    fn send_copy(&self, request: CopyRequest);
}

/// What all the device calls of one rank share. It does not keep the rank alive.
#[derive(Clone)]
pub(crate) struct GpuContext {
    rank: usize,
    runtime: Arc<dyn GpuRuntime>,
    budget: PinnedBudget,
    paths: Arc<PathMeters>,
}

impl GpuContext {
    pub fn new(rank: usize, runtime: Arc<dyn GpuRuntime>) -> Self {
        Self { rank, runtime, budget: PinnedBudget::default(), paths: Arc::default() }
    }
}

//! Calls on device memory, which are staged through pinned host memory or offloaded to RCCL or NCCL.
//!
//! A rank has one [`GpuContext`], a group one [`CommHandle`], and a call one [`DeviceCall`].
//!
//! Invariants:
//!
//! - Whoever drives the engine makes no driver call, and nothing here makes one when it is dropped. The caller
//!   records an event as it makes its call, and each device's Stream actor does the rest.
//! - A call's buffers are neither freed nor returned while a copy or a kernel may still touch them.

mod call;
mod ccl;
mod extent;
mod staging;
mod tracker;

use std::sync::Arc;

pub(crate) use self::call::{DeviceCall, GroupCall};
pub use self::ccl::CommRequest;
pub(crate) use self::ccl::{CommHandle, CommManager, CommSplit};
pub(crate) use self::extent::{Extent, Extents, Stride};
use self::staging::PinnedBudget;
pub use self::staging::{Copier, CopyRequest};
pub(crate) use self::tracker::LastCopy;
use crate::runtime::Runtime;

/// A runtime that can also reach the Stream actor of each device.
///
/// Both methods are called under the rank's lock, so they only pass the request on. A device's actor must take its
/// requests in the order in which they were sent.
pub trait GpuRuntime: Runtime {
    /// Passes a request to the [`Copier`] of its device.
    fn send_copy(&self, request: CopyRequest);

    /// Passes a request to the owner of its device's communicators. A runtime whose devices have no collective
    /// library never gets one.
    fn send_comm(&self, _request: CommRequest) {}
}

/// What all the device calls of one rank share. It does not keep the rank alive.
#[derive(Clone)]
pub(crate) struct GpuContext {
    rank: usize,
    runtime: Arc<dyn GpuRuntime>,
    budget: PinnedBudget,
}

impl GpuContext {
    pub fn new(rank: usize, runtime: Arc<dyn GpuRuntime>) -> Self {
        Self { rank, runtime, budget: PinnedBudget::default() }
    }
}

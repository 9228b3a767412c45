//! Counts the bytes that a rank's device calls move on each path, and tells a user who requires the vendor's library of
//! the calls that go through the host.

use std::sync::OnceLock;

use collectix_core::signature::Signature;
use metrics::{Counter, counter};
use parking_lot::Mutex;

use super::GpuContext;
use crate::telemetry;

/// Why a call on device memory goes through the host.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(super) enum Detour {
    #[strum(to_string = "the library lacks this call, type or operator, or would give another result")]
    Unsupported,
    #[strum(to_string = "its buffers are not all on the device that has the group's communicator")]
    Elsewhere,
    #[strum(
        to_string = "the other end has no device of its own with the library, or a device had a collective pending"
    )]
    Unmatched,
}

#[derive(Default)]
pub(super) struct PathMeters {
    /// For the vendor's library and for the host. Each is looked up on first use.
    bytes: [OnceLock<Counter>; 2],
    /// The codes of the method, the type and the operator of each call that has been announced.
    announced: Mutex<Vec<([u8; 3], Detour)>>,
}

/// A call whose path has yet to be counted.
pub(super) struct PathReport {
    pub signature: Signature,
    pub bytes: usize,
    pub is_required: bool,
}

impl PathReport {
    /// Counts the call as the library's, unless it takes a detour.
    pub fn submit(self, gpu: &GpuContext, detour: Option<Detour>) {
        let (Self { signature, bytes, is_required }, rank) = (self, gpu.rank);
        let path = if detour.is_some() { "host" } else { "vendor" };
        let new = || counter!("collectix_device_bytes_total", "rank" => rank.to_string(), "path" => path);
        gpu.paths.bytes[usize::from(detour.is_some())].get_or_init(new).increment(bytes as u64);

        let (kind, mut announced) =
            ([signature.method, signature.dtype, signature.op], gpu.paths.announced.lock());
        if let Some(detour) = detour.filter(|&detour| is_required && !announced.contains(&(kind, detour))) {
            announced.push((kind, detour));
            let text = format!(
                "{signature} goes through host memory although the vendor's library is required: {detour}"
            );
            gpu.runtime.spawn_blocking(Box::new(move || telemetry::announce(rank, &text)));
        }
    }
}

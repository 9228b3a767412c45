//! What lies behind NCCL's interface: communicators that pass their data through files, and so work between
//! processes. As on NVLink, a member that waits for a dead one waits until it is aborted.

mod arithmetic;
mod communicator;
mod job;
mod kernel;
mod launch;
pub mod mailbox;
mod version;

use std::time::Duration;

pub use self::arithmetic::{Arithmetic, size_of_type};
pub use self::communicator::Communicator;
pub use self::kernel::{Collective, Kernel, PeerRange, Transfers};
pub use self::version::NcclVersion;
use crate::error::HipError;
use crate::machine::machine;

pub type Status = u32;

pub const SUCCESS: Status = 0;
pub const DEVICE_ERROR: Status = 1;
pub const SYSTEM_ERROR: Status = 2;
pub const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
pub const IN_PROGRESS: Status = 7;

const POLL: Duration = Duration::from_micros(200);

/// What an injected error looks like here.
pub fn status_of(error: HipError) -> Status {
    if error == HipError::OutOfMemory { SYSTEM_ERROR } else { DEVICE_ERROR }
}

pub fn version() -> NcclVersion {
    machine().config.nccl
}

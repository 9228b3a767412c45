//! Calls on device memory: staged through pinned host memory, or offloaded to RCCL or NCCL.

mod call;
pub(crate) mod ccl;
pub(crate) mod staging;

pub(crate) use self::call::DeviceCall;

//! Calls on device memory: staged through pinned host memory, or offloaded to RCCL or NCCL.

pub(crate) mod ccl;
pub(crate) mod staging;

//! Systems on which a file takes its folder's permissions, and sockets have no limit.

use std::fs::OpenOptions;

pub(crate) fn private() -> OpenOptions {
    OpenOptions::new()
}

pub(crate) fn allow_descriptors(_wanted: u64) -> Result<(), u64> {
    Ok(())
}

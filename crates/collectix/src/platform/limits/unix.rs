//! The limits that the system sets on this process.

use rustix::process::{Resource, getrlimit};

pub(crate) fn open_files() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

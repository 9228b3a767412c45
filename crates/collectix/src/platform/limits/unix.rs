//! The limits that the system sets on this process.

use std::io;

use rustix::process::{Resource, getrlimit};

/// An error's text, with the limit that caused it if there is one.
pub(crate) fn describe(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current.filter(|_| error.raw_os_error() == Some(libc::EMFILE)) {
        Some(limit) => format!("{error}; its limit on open files (ulimit -n) is {limit}"),
        None => error.to_string(),
    }
}

//! Files and descriptors, on Unix.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Options under which a new file is open to its user alone.
pub(crate) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600);
    options
}

pub(crate) fn unlock(file: &File) -> io::Result<()> {
    file.unlock()
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Lets this process open `wanted` descriptors, or else returns the most that it may.
pub(crate) fn allow_descriptors(wanted: u64) -> Result<(), u64> {
    let limit = getrlimit(Resource::Nofile);
    let Some(current) = limit.current.filter(|&current| current < wanted) else { return Ok(()) };
    let raised = limit.maximum.map_or(wanted, |maximum| maximum.min(wanted));
    setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit }).map_err(|_| current)?;
    if raised == wanted { Ok(()) } else { Err(raised) }
}

/// An error's text, with the limit on descriptors if that caused it.
pub(crate) fn describe(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current.filter(|_| error.raw_os_error() == Some(libc::EMFILE)) {
        Some(limit) => format!("{error}; its limit on open files (ulimit -n) is {limit}"),
        None => error.to_string(),
    }
}

/// The file that a URL names by what follows `file://`.
pub(crate) fn path_in_url(rest: &str) -> Result<PathBuf, &'static str> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    if path.starts_with('/') { Ok(path.into()) } else { Err("is not file:///PATH, with three slashes") }
}

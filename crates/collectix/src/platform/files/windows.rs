//! Systems on which a file takes its folder's permissions, and sockets have no limit.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::PathBuf;

pub(crate) fn private() -> OpenOptions {
    OpenOptions::new()
}

/// The standard library unlocks twice, and Wine refuses the second time with an error that it does not expect.
pub(crate) fn unlock(file: &File) -> io::Result<()> {
    const LOCK_VIOLATION: i32 = 33;
    file.unlock()
        .or_else(|error| if error.raw_os_error() == Some(LOCK_VIOLATION) { Ok(()) } else { Err(error) })
}

pub(crate) fn descriptor_limit() -> usize {
    usize::MAX
}

pub(crate) fn allow_descriptors(_wanted: u64) -> Result<(), u64> {
    Ok(())
}

pub(crate) fn describe(error: &io::Error) -> String {
    error.to_string()
}

/// The file that a URL names by what follows `file://`. Slashes may lean either way.
pub(crate) fn path_in_url(rest: &str) -> Result<PathBuf, &'static str> {
    let rest = rest.replace('/', "\\");
    let rest = rest.strip_prefix("localhost").filter(|path| path.get(2..3) == Some(":")).unwrap_or(&rest);
    let path = rest.trim_start_matches('\\');
    match rest.len() - path.len() {
        _ if path.get(1..3) == Some(":\\") => Ok(path.into()),
        1 => Ok(rest.into()),
        _ if path.split_terminator('\\').count() >= 3 => Ok(format!(r"\\{path}").into()),
        _ => Err("is neither file:///C:/PATH nor file://SERVER/SHARE/PATH"),
    }
}

#[test]
fn a_url_names_a_drive_or_a_share() {
    for rest in ["/C:/jobs/a", "C:/jobs/a", r"/C:\jobs\a", "localhost/C:/jobs/a"] {
        assert_eq!(path_in_url(rest).unwrap().to_str(), Some(r"C:\jobs\a"));
    }
    for rest in ["nas/jobs/a", "//nas/jobs/a", "///nas/jobs/a", r"\\nas\jobs\a"] {
        assert_eq!(path_in_url(rest).unwrap().to_str(), Some(r"\\nas\jobs\a"));
    }
    assert!(path_in_url("a").is_err() && path_in_url("nas/jobs").is_err());
}

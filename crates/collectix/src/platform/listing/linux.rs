//! A list of the user's running ranks, on Linux.
//!
//! Each entry is a memfd of its rank, which others find through `/proc`. So it is open to the same user only, and is gone
//! however the rank ends.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, Mode};

const NAME: &str = "collectix-rank";

/// Lists an entry for as long as the file is open.
pub(crate) fn publish(entry: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?);
    rustix::fs::fchmod(&file, Mode::RUSR)?;
    file.write_all(entry)?;
    Ok(file)
}

/// Opens every entry. A forked child lists its parent's entry again, and may outlive it.
pub(crate) fn open_all() -> io::Result<impl Iterator<Item = File>> {
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    let processes = fs::read_dir("/proc")?.flatten().filter(is_process);
    let descriptors =
        processes.flat_map(|process| fs::read_dir(process.path().join("fd"))).flatten().flatten();
    let target = format!("/memfd:{NAME} (deleted)");
    let entries =
        descriptors.filter(move |it| fs::read_link(it.path()).is_ok_and(|link| link.as_os_str() == &*target));
    Ok(entries.flat_map(|descriptor| File::open(descriptor.path())))
}

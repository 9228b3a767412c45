//! A list of the user's running ranks, on Windows.
//!
//! Each entry is a file in the user's temporary folder, which the system deletes however its rank ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::windows::fs::OpenOptionsExt;

const EXTENSION: &str = "collectix-rank";
const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;

/// Lists an entry for as long as the file is open.
pub(crate) fn publish(entry: &[u8]) -> io::Result<File> {
    let path = std::env::temp_dir().join(format!("{:016x}.{EXTENSION}", getrandom::u64()?));
    let mut file =
        File::options().write(true).create_new(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE).open(path)?;
    file.write_all(entry)?;
    Ok(file)
}

/// Opens every entry.
pub(crate) fn open_all() -> io::Result<impl Iterator<Item = File>> {
    let paths = fs::read_dir(std::env::temp_dir())?.flatten().map(|entry| entry.path());
    Ok(paths
        .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
        .flat_map(File::open))
}

//! Systems on which running ranks are not listed, because an entry would outlive a rank that is killed.

use std::fs::File;
use std::io::{self, ErrorKind};

pub(crate) fn publish(_entry: &[u8]) -> io::Result<File> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn open_all() -> io::Result<std::iter::Empty<File>> {
    Err(io::Error::new(ErrorKind::Unsupported, "only Linux and Windows list them, so give a rank's address"))
}

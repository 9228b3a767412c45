//! Systems on which a process cannot be confined to some processors.

use std::io;

pub(crate) fn allowed_processors() -> io::Result<Vec<usize>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "ranks can be pinned only on Linux and Windows"))
}

pub(crate) fn confining_to<T>(_processors: &[usize], spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    spawn()
}

//! Systems on which a process cannot fork.

pub(crate) fn generation() -> usize {
    0
}

pub(crate) fn watch() {}

pub(crate) fn withhold<S>(_socket: &S) {}

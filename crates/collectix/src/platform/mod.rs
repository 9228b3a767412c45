//! Everything that differs between operating systems, with a file for each.

pub(crate) mod process;

//! Systems that set no limit on the open files of one process.

pub(crate) fn open_files() -> Option<u64> {
    None
}

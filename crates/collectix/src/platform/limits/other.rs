//! Systems that set no limit on the open files of one process.

pub(crate) fn describe(error: &std::io::Error) -> String {
    error.to_string()
}

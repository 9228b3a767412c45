//! How many files and sockets a process may have open, on Windows.

pub fn limit() -> String {
    "no limit to set on Windows".into()
}

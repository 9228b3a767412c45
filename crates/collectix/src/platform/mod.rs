//! The operating system and the process's environment. What differs between systems has a file for each.

#[cfg_attr(target_os = "linux", path = "affinity/linux.rs")]
#[cfg_attr(windows, path = "affinity/windows.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "affinity/other.rs")]
pub(crate) mod affinity;
pub(crate) mod ancestry;
pub(crate) mod environment;
pub(crate) mod exit;
#[cfg_attr(unix, path = "files/unix.rs")]
#[cfg_attr(windows, path = "files/windows.rs")]
pub(crate) mod files;
#[cfg_attr(unix, path = "fork/unix.rs")]
#[cfg_attr(not(unix), path = "fork/other.rs")]
pub(crate) mod fork;
#[cfg_attr(target_os = "linux", path = "host/linux.rs")]
#[cfg_attr(windows, path = "host/windows.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "host/other.rs")]
pub(crate) mod host;
#[cfg_attr(target_os = "linux", path = "listing/linux.rs")]
#[cfg_attr(windows, path = "listing/windows.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "listing/other.rs")]
pub(crate) mod listing;
pub(crate) mod process;
#[cfg(target_os = "linux")]
pub(crate) mod verbs;

/// How far the kernel has got with what a TCP connection was given to send.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendProgress {
    /// The bytes that the peer's kernel has not acknowledged, and those that it has.
    pub queued: usize,
    pub delivered: u64,
    /// For how long some bytes have been queued, leaving out the time in which the peer had no room for them.
    pub busy: std::time::Duration,
}

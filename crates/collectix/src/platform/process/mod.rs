//! Starting, signalling and cleaning up after other processes.
//!
//! A [`ProcessSpawner`] starts each process as a [`ProcessTree`], which is killed when it is dropped. [`Interrupts`]
//! catches the requests to stop this process, so that they can be passed on.

#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub(crate) use system::{CAN_SHARE_PORT, Interrupts, ProcessSpawner, ProcessTree, Signal};

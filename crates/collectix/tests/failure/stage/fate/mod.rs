//! What a rank can do to its own process. Each blow marks its time as `fault`.

#![allow(unsafe_code)]

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::thread;
use std::time::Duration;

pub use self::system::*;

/// Strikes from another thread, whatever this one is doing by then.
pub fn after(delay: Duration, blow: fn() -> !) {
    thread::spawn(move || {
        thread::sleep(delay);
        blow()
    });
}

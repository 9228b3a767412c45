//! Windows can only kill.

use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

use crate::stage::board;

const KILLED: i32 = 137;

pub fn die() -> ! {
    board::retire();
    board::mark("fault");
    // SAFETY: that handle is always open.
    unsafe { TerminateProcess(GetCurrentProcess(), KILLED as u32) };
    unreachable!()
}

pub fn was_struck(status: std::process::ExitStatus) -> bool {
    status.code() == Some(KILLED)
}

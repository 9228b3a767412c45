//! Which processors a process runs on, on Windows. Only the 64 of the process's own processor group are used.
#![allow(unsafe_code)]

use std::io;

use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetProcessAffinityMask, SetProcessAffinityMask,
};

/// The processors that this process may use. Windows numbers the hardware threads of a core next to each other.
pub(crate) fn allowed_processors() -> io::Result<Vec<usize>> {
    let mask = own_mask()?;
    Ok((0..usize::BITS as usize).filter(|processor| mask >> processor & 1 == 1).collect())
}

/// Runs `spawn` so that the process which it starts may use only these processors.
pub(crate) fn confining_to<T>(processors: &[usize], spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let before = own_mask()?;
    // A child inherits the affinity of the process that starts it.
    set_own_mask(processors.iter().map(|processor| 1 << processor).sum())?;
    let spawned = spawn();
    set_own_mask(before)?;
    spawned
}

fn own_mask() -> io::Result<usize> {
    let (mut own, mut system) = (0, 0);
    // SAFETY: the outputs point to locals.
    let has_succeeded = unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut system) } != 0;
    if has_succeeded { Ok(own) } else { Err(io::Error::last_os_error()) }
}

fn set_own_mask(mask: usize) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    let has_succeeded = unsafe { SetProcessAffinityMask(GetCurrentProcess(), mask) } != 0;
    if has_succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}

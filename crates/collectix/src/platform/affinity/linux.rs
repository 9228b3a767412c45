//! Which processors a process runs on, on Linux.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors that this thread may use, with the hardware threads of each core next to each other.
pub(crate) fn allowed_processors() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let mut processors: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&processor| allowed.is_set(processor)).collect();
    processors.sort_by_cached_key(|&processor| first_sibling(processor).unwrap_or(processor));
    Ok(processors)
}

/// Runs `spawn` so that the process which it starts may use only these processors.
pub(crate) fn confining_to<T>(processors: &[usize], spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (before, mut confined) = (sched_getaffinity(None)?, CpuSet::new());
    processors.iter().for_each(|&processor| confined.set(processor));
    // A child inherits the affinity of the thread that starts it.
    sched_setaffinity(None, &confined)?;
    let spawned = spawn();
    sched_setaffinity(None, &before)?;
    spawned
}

fn first_sibling(processor: usize) -> Option<usize> {
    let siblings =
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"));
    siblings.ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

//! Calls on device buffers, through the production loader and actors.

#[path = "../cluster/mod.rs"]
#[allow(dead_code, unused_imports, reason = "shared with the other tests")]
mod cluster;
mod cudarc;
mod faults;
mod kernels;
mod mail;
mod order;
mod pinned;
mod results;
mod rig;
mod stuck;
mod symmetric;

use self::rig::*;

fn sum_of_patterns(ranks: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index % 100_003 * 16 * ranks + ranks * (ranks + 1) / 2) as u32).collect()
}

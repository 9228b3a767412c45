//! Huge pages for the heap. A large simulation spends a quarter of its time on page faults and TLB misses.

use std::os::unix::process::CommandExt;
use std::process::Command;

const SETTING: &str = "GLIBC_TUNABLES";

/// Starts the program over, because glibc reads its settings only at the start. If the user has made
/// settings of their own, or it cannot be done, the run goes on as it is.
pub fn prefer_huge() {
    if let (None, Ok(program)) = (std::env::var_os(SETTING), std::env::current_exe()) {
        _ = Command::new(program)
            .args(std::env::args_os().skip(1))
            .env(SETTING, "glibc.malloc.hugetlb=1")
            .exec();
    }
}

//! `collectix doctor`: what this machine offers, and why anything is off.
//!
//! Whatever can be tried is tried. The command fails only for what would fail a job that has no choice:
//! a machine with no GPU, no RDMA or no shared memory is healthy.

#[cfg_attr(unix, path = "descriptors/unix.rs")]
#[cfg_attr(windows, path = "descriptors/windows.rs")]
mod descriptors;
mod gpu;
mod link;
mod processor;
mod rdma;
mod report;
mod settings;

use std::env::consts::{ARCH, OS};

use collectix::Transport;

use self::report::Report;
use crate::Outcome;

const ALL_REDUCE_WORKS: &str = "works: two ranks finished an all-reduce";

pub fn main() -> Outcome {
    let mut report = Report::default();

    report.section("Machine")?;
    report.fact("collectix", format_args!("{} for {OS} on {ARCH}", env!("CARGO_PKG_VERSION")))?;
    report.fact("cores", processor::cores())?;
    report.fact("SIMD", processor::simd_level())?;
    report.fact("descriptors", descriptors::limit())?;

    report.section("Links")?;
    match link::try_out(Transport::Shm) {
        Ok(()) => report.fact("shared memory", ALL_REDUCE_WORKS)?,
        Err(why) => report.fact("shared memory", format_args!("off, so `auto` uses TCP: {why}"))?,
    }
    report.check("loopback TCP", link::try_out(Transport::Tcp).map(|()| ALL_REDUCE_WORKS))?;
    rdma::examine(&mut report)?;

    report.section("Settings")?;
    settings::examine(&mut report)?;

    gpu::examine(&mut report)?;

    report.conclude()
}

//! A library with the C interfaces of HIP, the CUDA driver and NCCL, so that the real loader, FFI and actors run in
//! tests with no GPU.
//!
//! It is stricter than hardware:
//!
//! - The host faults if it touches device memory, and new memory is not zero.
//! - A copy starts after a seeded delay and moves its bytes in pieces, each as late as its rate allows.
//! - Only events order streams, apart from the null stream's rules for blocking ones.
//! - A call that breaks one of HIP's rules, or relies on a wait that hardware would hide, prints the rule
//!   and aborts the process.
//!
//! It stands for CUDA under the names `libcuda.so` and `libcuda.so.1`, which `scripts/test-cuda` gives it.
//!
//! A test calls [`install`] before it uses a device. A child process is given [`library_path`] in
//! `COLLECTIX_HIP_LIBRARY`, and any of these:
//!
//! | variable | default | meaning |
//! | --- | --- | --- |
//! | `HIP_EMULATOR_DEVICES` | 2 | The number of devices, which may be 0. |
//! | `HIP_EMULATOR_RATE` | 8e9 | Bytes a second, for each direction of each device. 0 is no limit. |
//! | `HIP_EMULATOR_RATE_TO_HOST`, `HIP_EMULATOR_RATE_TO_DEVICE` | the above | The same for one direction. |
//! | `HIP_EMULATOR_JITTER_US` | 200 | The longest delay before a copy, in microseconds. |
//! | `HIP_EMULATOR_SEED` | 0 | The seed of those delays. |
//! | `HIP_EMULATOR_TRACE` | | A file to which each copy appends a line of JSON. Processes may share it. |
//!
//! A line has `pid`, `device`, `direction` (`to_host` or `to_device`), `bytes`, `start` and `end` in Unix
//! nanoseconds, and `pinned_peak`, the most bytes that had been pinned through that device.
#![cfg_attr(feature = "stand-in", allow(dead_code, unused_imports))]

mod capture;
mod config;
mod control;
mod error;
mod export;
mod fault;
mod gpu;
mod machine;
mod memory;
mod nccl;
mod queue;
#[cfg_attr(unix, path = "reservation/unix.rs")]
#[cfg_attr(windows, path = "reservation/windows.rs")]
mod reservation;
mod storage;
mod streams;
mod trace;
mod work;

pub use control::{Control, install, install_collectives, install_with, library_path};
pub use error::HipError;
pub use fault::Effect;
pub use gpu::Usage;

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
//! # Races
//!
//! Two pieces of queued work that touch the same device or pinned bytes, one of them writing, must be ordered. If they
//! are not, the process aborts and names both, however the work happened to be timed. These give order:
//!
//! - a stream, and a wait for an event;
//! - a synchronize, or a query that saw the work end, on any thread, before the later work is queued;
//! - a flag wait, which puts the work behind it after all that the host had seen end when it raised the flag.
//!
//! The wait inside a free, a shared hardware queue and NCCL's launch order do not. The host's own reads and writes of
//! pinned memory are not checked, nor is [`Control::peek`], nor work in another process. A test that races on purpose
//! calls [`Control::record_races`].
//!
//! # Streams
//!
//! | what | HIP | CUDA |
//! | --- | --- | --- |
//! | A stream that waits | Holds up the others on its hardware queue. Each priority has four. | Holds up no other. |
//! | A query of an event whose stream was destroyed | Aborts. | Works. |
//! | Freeing device or pinned memory | Waits for the whole device. | The same. |
//! | An allocation, a free or a query during a global capture | Invalidates it, unless the thread is in relaxed mode. | The same. |
//! | A query of a captured event or stream, or a device synchronize | Invalidates the capture, in any mode. | The same. |
//! | A query of an earlier event of a stream that now captures | Invalidates the capture, in any mode. A wait for that event fails. | Works. |
//! | A synchronous copy or fill during a capture | Invalidates it, in any mode. | Works in relaxed mode. |
//!
//! Captured work never runs. A capture restricts only the calls that are made on its own device.
//!
//! # NCCL and RCCL
//!
//! Communicators must be non-blocking. A job is what one does while it reports `ncclInProgress`. There is no
//! `ncclCommSplit`, so that nothing can come to rely on a function that crashes in some releases of RCCL.
//!
//! | version | behaviour |
//! | --- | --- |
//! | all | A device runs NCCL's kernels one at a time, in launch order, so ranks that launch in different orders deadlock. A lone send or receive is exempt until [`Control::order_lone_transfers`]. |
//! | all | The first send to a peer stays in progress until that peer's first receive, and the other way round. |
//! | all | Members that disagree on a collective, its size or its root hang until they are aborted. |
//! | all | Finalize waits only for the member's own kernels. Destroy and abort then wait until every peer has finalized, aborted or exited, and then for the whole device. |
//! | all | Two members may share a device only if their `NCCL_HOSTID` differ. |
//! | 2.18 | A job must be aborted by the thread that started it. |
//! | from 2.22 | The first collective waits until every member has made its own. |
//! | from 2.23 | Every launch is a job. Before, a launch that connects nothing is on its stream when the call returns. |
//! | before 2.27 | A thread that has a job in progress may neither use another communicator nor end. |
//!
//! # Setting it up
//!
//! A test calls [`install`] before it uses a device. A child process is given [`library_path`] in
//! `COLLECTIX_HIP_LIBRARY`, and any of these:
//!
//! | variable | default | meaning |
//! | --- | --- | --- |
//! | `HIP_EMULATOR_DEVICES` | 2 | The number of devices, which may be 0. |
//! | `HIP_EMULATOR_RATE` | 8e9 | Bytes a second, for each direction of each device. 0 is no limit. |
//! | `HIP_EMULATOR_RATE_TO_HOST`, `HIP_EMULATOR_RATE_TO_DEVICE` | the above | The same for one direction. |
//! | `HIP_EMULATOR_JITTER_US` | 200 | The longest delay before a copy, a kernel or a job, in microseconds. |
//! | `HIP_EMULATOR_SEED` | 0 | The seed of those delays. |
//! | `HIP_EMULATOR_NCCL` | 2.27.3 | The version of NCCL and RCCL. |
//! | `HIP_EMULATOR_HW_QUEUES` | 4 | HIP's hardware queues for each priority of each device. With 0, streams share none. |
//! | `HIP_EMULATOR_ABORT_ON_FAULT` | 0 | With 1, an error in a copy or a kernel ends the process, as it does on HIP. With 0, the device keeps returning the error, as on CUDA. |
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
mod race;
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

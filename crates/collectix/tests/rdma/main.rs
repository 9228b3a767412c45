//! Ranks as processes, over RDMA. `scripts/test-rdma` runs the ignored tests, in a machine that has a device.

#![cfg(target_os = "linux")]

#[path = "../failure/check.rs"]
#[allow(dead_code, reason = "it serves the tests of failures too")]
mod check;
#[path = "../litmus/mod.rs"]
mod litmus;
#[path = "../api/reference/mod.rs"]
#[allow(dead_code, unused_imports, reason = "it serves the tests of the API too")]
mod reference;
#[path = "../failure/stage/mod.rs"]
#[allow(dead_code, reason = "it serves the tests of failures too")]
mod stage;

mod calls;
mod fallbacks;
mod faults;
mod rig;

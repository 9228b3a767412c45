//! Ranks in processes of their own, each with one device, as in a real job. Every test here runs on hardware too.
//!
//! `scripts/check-gpu` goes by the names of the modules: all that are in `library` need two ranks of RCCL or NCCL.

#[path = "../cluster/mod.rs"]
#[allow(dead_code, unused_imports, reason = "shared with the other tests")]
mod cluster;
#[path = "../device/kernels/mod.rs"]
mod kernels;
#[path = "../device/rig.rs"]
#[allow(dead_code, reason = "shared with the device tests")]
mod rig;

mod alone;
mod library {
    mod faults;
    mod order;
    mod results;
}
mod rank;
mod stream_wait;

//! Collectives on GPU memory.
//!
//! A [`DeviceBuffer`] goes into the same calls as a `Vec`, and ranks may differ in which they pass. While
//! one piece of it is on the network, the next is leaving the device and the last is returning. Where every
//! rank has RCCL or NCCL and a device of its own, that library [takes over](crate::Vendor).
//!
//! ```
//! use collectix::ReduceOp;
//! use collectix::device::{Device, DeviceBuffer};
//!
//! let group = collectix::init().wait()?;
//! match Device::hip(0).or_else(|_| Device::cuda(0)) {
//!     Ok(device) => {
//!         let gradient = DeviceBuffer::from_slice(&device, &[0.5_f32; 1024])?;
//!         let gradient = group.all_reduce(gradient, ReduceOp::Avg).wait()?;
//!         assert_eq!(gradient.len(), 1024);
//!     }
//!     Err(why) => println!("no GPU: {why}"),
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A call starts after the work that is already queued on the device's default stream, or on the stream
//! given to [`Group::after`](crate::Group::after). The caller's thread records an event on that stream, because that
//! is what fixes the order. It never waits for the device. When the call's
//! [`Work`](crate::Work) has ended, the result is in device memory for every stream to see, and
//! [`Work::wait_on`](crate::Work::wait_on) lets one stream have it sooner.

#[doc(hidden)]
pub use collectix_device::ccl;
pub use collectix_device::{
    Device, DeviceBuffer, DeviceError, DeviceInfo, RuntimeInfo, Stream, Unavailable, Version, cuda, hip,
};

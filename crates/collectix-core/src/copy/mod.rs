//! Copies of the size of a segment. Each function does what `target.copy_from_slice(source)` does.
//!
//! [`copy`] is the quickest way into the cache, and [`stream`] goes past it where the processor can.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "other.rs")]
mod processor;

pub use self::processor::{copy, stream};

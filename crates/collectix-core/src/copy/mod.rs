//! Copies of the size of a segment.
//!
//! [`copy`] and [`stream`] do what `target.copy_from_slice(source)` does. The first is the quickest way into the
//! cache, and the second goes past it where the processor can.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "other.rs")]
mod processor;

pub use self::processor::{copy, prefetch, prefetch_for_write, stream};

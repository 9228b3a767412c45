//! The C library's copy.

pub use self::copy as stream;

/// Copies.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}

/// Says that this byte is about to be read.
#[inline]
pub fn prefetch(_byte: *const u8) {}

/// Says that this byte is about to be written.
#[inline]
pub fn prefetch_for_write(_byte: *const u8) {}

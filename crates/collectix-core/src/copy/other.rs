//! The C library's copy.

pub use self::copy as stream;

/// Copies.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}

/// Says that these bytes are about to be read.
#[inline]
pub fn prefetch(_bytes: &[u8]) {}

/// Says that this byte is about to be written.
#[inline]
pub fn prefetch_for_write(_byte: *const u8) {}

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

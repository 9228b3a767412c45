//! Copies of the size of a segment.
//!
//! On x86 the C library makes these with `rep movsb`. Between buffers that are not aligned alike, as a ring and
//! the heap are not, AMD's processors take up to twice as long over that as over a loop of vector moves.

#[cfg(target_arch = "x86_64")]
mod streaming;

use std::hint::black_box;

#[cfg(not(target_arch = "x86_64"))]
pub use self::copy as stream;
#[cfg(target_arch = "x86_64")]
pub use self::streaming::stream;
use crate::reduce::simd::map;

/// Below this the C library uses vector moves itself.
const LEAST_BYTES: usize = 2 << 10;
const LINE: usize = 64;

/// As `target.copy_from_slice(source)`.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    if cfg!(target_arch = "x86_64") && source.len() >= LEAST_BYTES {
        by_vectors(target, source);
    } else {
        target.copy_from_slice(source);
    }
}

fn by_vectors(target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    let head = to_next_line(target);
    target[..head].copy_from_slice(&source[..head]);
    // Or the compiler would turn the loop back into a call.
    let zero = black_box(0);
    map(&mut target[head..], &source[head..], move |byte: u8| byte | zero);
}

fn to_next_line(bytes: &[u8]) -> usize {
    bytes.as_ptr().addr().wrapping_neg() % LINE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (0..2 * LEAST_BYTES).map(|index| (index % 251 + 1) as u8).collect();
        let lengths = [0, 1, 63, 64, LEAST_BYTES - 1, LEAST_BYTES, LEAST_BYTES + 62, LEAST_BYTES + 256];
        for (at, len) in (0..=LINE).flat_map(|at| lengths.map(|len| (at, len))) {
            let mut expected = vec![0; source.len()];
            expected[at..at + len].copy_from_slice(&source[..len]);
            for way in [copy, stream] {
                let mut target = vec![0; source.len()];
                way(&mut target[at..at + len], &source[..len]);
                assert!(target == expected, "{len} bytes at {at}");
            }
        }
    }
}

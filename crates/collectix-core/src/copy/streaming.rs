//! Stores that go straight to memory, and so need not first fetch the lines that they overwrite.
#![allow(unsafe_code)]

use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

use super::{LINE, to_next_line};

/// As `target.copy_from_slice(source)`, but it leaves the target in no cache.
pub fn stream(target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    let head = to_next_line(target).min(target.len());
    target[..head].copy_from_slice(&source[..head]);
    let ((targets, tail), (sources, rest)) =
        (target[head..].as_chunks_mut::<LINE>(), source[head..].as_chunks());
    tail.copy_from_slice(rest);
    // SAFETY: each store is to an aligned quarter of a line of `target`. Nothing touches them before the fence.
    unsafe {
        for (target, &source) in targets.iter_mut().zip(sources) {
            for (quarter, lanes) in bytemuck::cast::<[u8; LINE], [__m128i; 4]>(source).into_iter().enumerate()
            {
                _mm_stream_si128(target.as_mut_ptr().cast::<__m128i>().add(quarter), lanes);
            }
        }
        _mm_sfence();
    }
}

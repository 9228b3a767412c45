//! On x86 the C library copies with `rep movsb`. Between buffers that are not aligned alike, as a ring and the
//! heap are not, Zen 4 takes up to twice as long over that as over a loop of vector moves. On Zen 5 it is the
//! loop that takes half as long again.

use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};
use std::hint::black_box;
use std::sync::LazyLock;

use raw_cpuid::CpuId;

use crate::reduce::simd::map;

/// Below this the C library uses vector moves itself.
const LEAST_BYTES: usize = 2 << 10;
const LINE: usize = 64;
const ZEN_5_FAMILY: u8 = 0x1a;

static PREFERS_VECTORS: LazyLock<bool> = LazyLock::new(|| {
    let processor = CpuId::new();
    processor.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        && processor.get_feature_info().is_some_and(|features| features.family_id() < ZEN_5_FAMILY)
});

/// Copies.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    if source.len() >= LEAST_BYTES && *PREFERS_VECTORS {
        by_vectors(target, source);
    } else {
        target.copy_from_slice(source);
    }
}

fn by_vectors(target: &mut [u8], source: &[u8]) {
    let (target, source) = copy_to_next_line(target, source);
    // Or the compiler would turn the loop back into a call.
    let zero = black_box(0);
    map(target, source, move |byte: u8| byte | zero);
}

/// Copies with stores that go straight to memory, and so need not first fetch the lines that they overwrite.
#[allow(unsafe_code)]
pub fn stream(target: &mut [u8], source: &[u8]) {
    let (target, source) = copy_to_next_line(target, source);
    let ((targets, tail), (sources, rest)) = (target.as_chunks_mut::<LINE>(), source.as_chunks());
    tail.copy_from_slice(rest);
    // SAFETY: each store is to an aligned quarter of a line of `target`. Nothing touches them before the fence.
    unsafe {
        for (target, &source) in targets.iter_mut().zip(sources) {
            let quarters = bytemuck::cast::<[u8; LINE], [__m128i; 4]>(source);
            for (quarter, lanes) in quarters.into_iter().enumerate() {
                _mm_stream_si128(target.as_mut_ptr().cast::<__m128i>().add(quarter), lanes);
            }
        }
        _mm_sfence();
    }
}

/// Says that this byte is about to be read.
#[inline]
#[allow(unsafe_code, unused_unsafe, reason = "only older compilers take a prefetch for unsafe")]
pub fn prefetch(byte: *const u8) {
    // SAFETY: a prefetch has no effect that the program can see.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(byte.cast()) }
}

/// Says that this byte is about to be written, so that its line is taken from other cores' caches meanwhile.
#[inline]
#[allow(unsafe_code)]
pub fn prefetch_for_write(byte: *const u8) {
    let address = byte.addr();
    // SAFETY: a prefetch has no effect that the program can see, and a processor that lacks this one ignores it.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
}

/// Returns what is left, of which the target starts a cache line unless it is empty.
fn copy_to_next_line<'a>(target: &'a mut [u8], source: &'a [u8]) -> (&'a mut [u8], &'a [u8]) {
    assert_eq!(target.len(), source.len());
    let head = (target.as_ptr().addr().wrapping_neg() % LINE).min(target.len());
    target[..head].copy_from_slice(&source[..head]);
    (&mut target[head..], &source[head..])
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
            for way in [copy, by_vectors, stream] {
                let mut target = vec![0; source.len()];
                way(&mut target[at..at + len], &source[..len]);
                assert!(target == expected, "{len} bytes at {at}");
            }
        }
    }
}

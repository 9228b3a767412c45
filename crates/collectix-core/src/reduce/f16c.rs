//! `f16` conversions by x86's own instructions, which the compiler does not find in the portable ones.
//!
//! Each function converts whole vectors and returns how many elements that was: none on other CPUs.

use multiversion::multiversion;
use multiversion::target::match_target;

#[multiversion(targets("x86_64+avx+f16c"))]
pub fn widen(partials: &mut [u8], elements: &[u8]) -> usize {
    match_target! {
        "x86_64+avx+f16c" => {
            use std::arch::x86_64::_mm256_cvtph_ps;
            use bytemuck::cast;

            let (partials, elements) = (partials.as_chunks_mut::<32>().0, elements.as_chunks::<16>().0);
            for (partials, elements) in partials.iter_mut().zip(elements) {
                *partials = cast(_mm256_cvtph_ps(cast(*elements)));
            }
            elements.len() * 8
        },
        _ => {
            let _ = (partials, elements);
            0
        }
    }
}

#[multiversion(targets("x86_64+avx+f16c"))]
pub fn round(elements: &mut [u8], partials: &[u8], divisor: f32) -> usize {
    match_target! {
        "x86_64+avx+f16c" => {
            use std::arch::x86_64::*;
            use bytemuck::cast;

            let nan = cast(_mm256_set1_epi32(<f32 as super::float::Float>::NAN));
            let (elements, partials) = (elements.as_chunks_mut::<16>().0, partials.as_chunks::<32>().0);
            for (elements, partials) in elements.iter_mut().zip(partials) {
                let mut values = cast(*partials);
                if divisor != 1.0 {
                    values = _mm256_div_ps(values, _mm256_set1_ps(divisor));
                }
                values = _mm256_blendv_ps(values, nan, _mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
                *elements = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values));
            }
            partials.len() * 8
        },
        _ => {
            let _ = (elements, partials, divisor);
            0
        }
    }
}

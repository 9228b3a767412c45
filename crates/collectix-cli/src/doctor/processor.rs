//! What the processor offers this process.

use std::num::NonZero;

use multiversion::multiversion;
use multiversion::target::match_target;

/// After affinity and quotas, which is the count that decides whether waiting ranks spin.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Dispatched as the reduction kernels are, among the same targets.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn simd_level() -> &'static str {
    match_target! {
        "x86_64+avx512f+avx512bw+avx512dq+avx512vl" => "AVX-512",
        "x86_64+avx2" => "AVX2",
        "x86_64+sse2" => "SSE2",
        "aarch64+neon" => "NEON",
        _ => "the compiler's baseline",
    }
}

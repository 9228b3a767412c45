//! The loops that every kernel is made of, compiled for each SIMD level and chosen at run time.
//!
//! They are plain element-wise loops, which the compiler vectorises once the closure is inlined. Rust neither
//! reorders nor fuses float operations, so every level computes the same bits.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// A `T` at any address, so that any bytes can be viewed as a slice of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Unaligned<T>(T);

// NEON and SSE2 are their architectures' baselines, so the fallback version has them.
macro_rules! at_every_level {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
        $function
    )*};
}

at_every_level! {
    /// `target[i] = f(source[i])`.
    pub fn map<S: Pod, T: Pod>(target: &mut [u8], source: &[u8], f: impl Fn(S) -> T) {
        let target: &mut [Unaligned<T>] = cast_slice_mut(target);
        let source: &[Unaligned<S>] = cast_slice(source);
        debug_assert_eq!(target.len(), source.len());
        for (target, source) in target.iter_mut().zip(source) {
            target.0 = f(source.0);
        }
    }

    /// `target[i] = f(target[i])`.
    fn map_in_place<T: Pod>(target: &mut [u8], f: impl Fn(T) -> T) {
        let target: &mut [Unaligned<T>] = cast_slice_mut(target);
        for target in target {
            target.0 = f(target.0);
        }
    }

    /// `target[i] = f(left[i], right[i])`.
    pub fn zip<L: Pod, R: Pod, T: Pod>(target: &mut [u8], left: &[u8], right: &[u8], f: impl Fn(L, R) -> T) {
        let target: &mut [Unaligned<T>] = cast_slice_mut(target);
        let (left, right): (&[Unaligned<L>], &[Unaligned<R>]) = (cast_slice(left), cast_slice(right));
        debug_assert!(target.len() == left.len() && target.len() == right.len());
        for ((target, left), right) in target.iter_mut().zip(left).zip(right) {
            target.0 = f(left.0, right.0);
        }
    }

    /// `target[i] = f(target[i], right[i])`.
    pub fn zip_in_place<R: Pod, T: Pod>(target: &mut [u8], right: &[u8], f: impl Fn(T, R) -> T) {
        let target: &mut [Unaligned<T>] = cast_slice_mut(target);
        let right: &[Unaligned<R>] = cast_slice(right);
        debug_assert_eq!(target.len(), right.len());
        for (target, right) in target.iter_mut().zip(right) {
            target.0 = f(target.0, right.0);
        }
    }
}

/// `target[i] = f(source[i])`, in place if there is no `source`.
#[inline]
pub fn unary<T: Pod>(target: &mut [u8], source: Option<&[u8]>, f: impl Fn(T) -> T) {
    match source {
        Some(source) => map(target, source, f),
        None => map_in_place(target, f),
    }
}

/// `target[i] = f(left[i], right[i])`, in place if there is no `left`.
#[inline]
pub fn binary<T: Pod>(target: &mut [u8], left: Option<&[u8]>, right: &[u8], f: impl Fn(T, T) -> T) {
    match left {
        Some(left) => zip(target, left, right, f),
        None => zip_in_place(target, right, f),
    }
}

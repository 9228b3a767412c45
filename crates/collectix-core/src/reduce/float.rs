//! Float formats at the level of bits: their order, and the one NaN that results use.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, cast};

use crate::dtype::{F8E4M3, F8E5M2, bf16, f16};

/// A sign-and-magnitude float format.
pub trait Float: Pod {
    /// The signed integer of the same size.
    type Bits: Pod + Ord;
    /// The NaN that every result uses. Hardware would pass on the payload of whichever operand came first.
    const NAN: Self::Bits;

    fn is_nan(bits: Self::Bits) -> bool;

    /// Maps bits to an integer that sorts as the float does, with `-0.0` below `+0.0`.
    fn order(bits: Self::Bits) -> Self::Bits;
}

macro_rules! floats {
    ($($float:ty: $bits:ty, greatest $greatest:literal, nan $nan:literal;)*) => {$(
        impl Float for $float {
            type Bits = $bits;
            const NAN: $bits = $nan;

            #[inline]
            fn is_nan(bits: $bits) -> bool {
                bits & <$bits>::MAX > $greatest
            }

            #[inline]
            fn order(bits: $bits) -> $bits {
                if bits < 0 { bits ^ <$bits>::MAX } else { bits }
            }
        }
    )*};
}

floats! {
    F8E4M3: i8, greatest 0x7e, nan 0x7f;
    F8E5M2: i8, greatest 0x7c, nan 0x7e;
    f16: i16, greatest 0x7c00, nan 0x7e00;
    bf16: i16, greatest 0x7f80, nan 0x7fc0;
    f32: i32, greatest 0x7f80_0000, nan 0x7fc0_0000;
    f64: i64, greatest 0x7ff0_0000_0000_0000, nan 0x7ff8_0000_0000_0000;
}

/// A format that the CPU computes in.
pub trait Native:
    Float + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn from_f64(value: f64) -> Self;

    /// Replaces any NaN with [`Float::NAN`].
    #[inline]
    fn canonical(self) -> Self {
        // Selects between integers, because the optimiser may take one float NaN for another.
        cast(if self.partial_cmp(&self).is_none() { Self::NAN } else { cast(self) })
    }
}

impl Native for f32 {
    #[inline]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Native for f64 {
    #[inline]
    fn from_f64(value: f64) -> Self {
        value
    }
}

//! The floats that accumulate in `f32`, and their conversions to and from it.
//!
//! `half` and `float8` convert with branches, which do not vectorise, and `float8` saturates, even turning an
//! infinity into a finite value. Here each case is computed and one is then selected.

use bytemuck::{Pod, cast};

use super::f16c;
use super::float::Float;
use crate::dtype::{F8E4M3, F8E5M2, bf16, f16};

/// A format that accumulates in `f32`.
pub trait Narrow: Pod {
    /// Converts exactly.
    fn widen(self) -> f32;

    /// Rounds to nearest, with ties to even. Overflow gives infinity, or NaN if the format has none.
    fn round(value: f32) -> Self;

    /// Widens as many leading elements as the CPU has instructions for, and returns their number.
    fn widen_in_hardware(_partials: &mut [u8], _elements: &[u8]) -> usize {
        0
    }

    /// Divides and rounds as many leading partials as the CPU has instructions for, and returns their number.
    fn round_in_hardware(_elements: &mut [u8], _partials: &[u8], _divisor: f32) -> usize {
        0
    }
}

impl Narrow for bf16 {
    #[inline]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline]
    fn round(value: f32) -> Self {
        let rounded = shift_to_even(value.to_bits() as i32, 16);
        cast(if value.is_nan() { i32::from(<Self as Float>::NAN) } else { rounded } as i16)
    }
}

macro_rules! short_floats {
    ($($float:ty: $bits:ty, exponent $exponent:literal, infinity $infinity:literal
        $(, hardware $hardware:ident)?;)*) => {$(
        impl Short for $float {
            const EXPONENT: i32 = $exponent;
            const MANTISSA: i32 = <$bits>::BITS as i32 - 1 - $exponent;
            const HAS_INFINITY: bool = $infinity;
            const NAN_BITS: i32 = <$float as Float>::NAN as i32;
        }

        impl Narrow for $float {
            #[inline]
            fn widen(self) -> f32 {
                Self::decode(cast::<Self, $bits>(self).into())
            }

            #[inline]
            fn round(value: f32) -> Self {
                cast(Self::encode(value) as $bits)
            }

            $(
                fn widen_in_hardware(partials: &mut [u8], elements: &[u8]) -> usize {
                    $hardware::widen(partials, elements)
                }

                fn round_in_hardware(elements: &mut [u8], partials: &[u8], divisor: f32) -> usize {
                    $hardware::round(elements, partials, divisor)
                }
            )?
        }
    )*};
}

short_floats! {
    F8E4M3: i8, exponent 4, infinity false;
    F8E5M2: i8, exponent 5, infinity true;
    f16: i16, exponent 5, infinity true, hardware f16c;
}

/// A format with a shorter exponent than `f32`. Its bits are held sign-extended in an `i32`.
trait Short {
    const EXPONENT: i32;
    const MANTISSA: i32;
    const HAS_INFINITY: bool;
    const NAN_BITS: i32;

    const BIAS: i32 = (1 << (Self::EXPONENT - 1)) - 1;
    const MAGNITUDE: i32 = (1 << (Self::EXPONENT + Self::MANTISSA)) - 1;
    /// The least magnitude that is not finite.
    const OVERFLOW: i32 = if Self::HAS_INFINITY {
        Self::MAGNITUDE >> Self::MANTISSA << Self::MANTISSA
    } else {
        Self::MAGNITUDE
    };
    /// How many more mantissa bits `f32` has.
    const SHIFT: i32 = 23 - Self::MANTISSA;
    /// The difference of the two exponent biases, as `f32` bits.
    const REBIAS: i32 = (127 - Self::BIAS) << 23;
    /// The exponent of the gap between subnormals.
    const QUANTUM: i32 = 1 - Self::BIAS - Self::MANTISSA;

    #[inline]
    fn decode(bits: i32) -> f32 {
        let magnitude = bits & Self::MAGNITUDE;
        let normal = (magnitude << Self::SHIFT).wrapping_add(Self::REBIAS);
        let subnormal = cast(magnitude as f32 * power_of_two(Self::QUANTUM));
        let finite = if magnitude < 1 << Self::MANTISSA { subnormal } else { normal };
        // Filling the exponent keeps the mantissa, which tells infinity from NaN.
        let fill = if magnitude >= Self::OVERFLOW { cast(f32::INFINITY) } else { 0 };
        cast(finite | fill | (bits & i32::MIN))
    }

    #[inline]
    fn encode(value: f32) -> i32 {
        let magnitude = value.abs();
        let normal = shift_to_even(cast::<f32, i32>(magnitude).wrapping_sub(Self::REBIAS), Self::SHIFT);
        // The last bit of this addend is worth one quantum, so the addition does the rounding.
        let addend = power_of_two(Self::QUANTUM + 23);
        let subnormal = cast::<f32, i32>(magnitude + addend).wrapping_sub(cast(addend));
        let rounded = if magnitude < power_of_two(1 - Self::BIAS) { subnormal } else { normal };
        let sign = (cast::<f32, i32>(value) >> 31) & !Self::MAGNITUDE;
        let is_nan =
            if Self::HAS_INFINITY { value.is_nan() } else { rounded >= Self::OVERFLOW || value.is_nan() };
        if is_nan { Self::NAN_BITS } else { sign | rounded.min(Self::OVERFLOW) }
    }
}

/// `bits >> shift`, rounded to nearest with ties to even.
#[inline]
fn shift_to_even(bits: i32, shift: i32) -> i32 {
    let odd = (bits >> shift) & 1;
    bits.wrapping_add((1 << (shift - 1)) - 1).wrapping_add(odd) >> shift
}

/// Exact for any normal `f32`, which `powi` does not promise.
#[inline]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

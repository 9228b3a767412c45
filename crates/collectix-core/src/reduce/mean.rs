//! Exact integer averages: sums too wide to overflow, divided toward zero.
//!
//! A faulty peer can send a sum that is too large for any real contributions. The quotient then wraps.

use bytemuck::Pod;

/// An integer whose sums are kept in `Sum`.
pub trait Mean<Sum>: Pod {
    fn widen(self) -> Sum;

    /// `count` is not zero.
    fn divide(sum: Sum, count: u32) -> Self;
}

macro_rules! means {
    ($($integer:ty => $sum:ty, divided as $quotient:ty;)*) => {$(
        impl Mean<$sum> for $integer {
            #[inline]
            fn widen(self) -> $sum {
                self.into()
            }

            #[inline]
            fn divide(sum: $sum, count: u32) -> Self {
                (<$quotient>::from(sum) / <$quotient>::from(count)) as Self
            }
        }
    )*};
}

means! {
    i8 => i32, divided as i64;
    u8 => u32, divided as u32;
    i16 => i32, divided as i64;
    u16 => u32, divided as u32;
    i8 => i64, divided as i64;
    u8 => u64, divided as u64;
    i16 => i64, divided as i64;
    u16 => u64, divided as u64;
    i32 => i64, divided as i64;
    u32 => u64, divided as u64;
    i64 => i128, divided as i128;
    u64 => u128, divided as u128;
}

/// The sums of the high and of the low 64 bits. With no carry between them, they add as two `u128`s.
pub type Halves = [i128; 2];

impl Mean<Halves> for u128 {
    #[inline]
    fn widen(self) -> Halves {
        [(self >> 64) as i128, (self as u64).into()]
    }

    #[inline]
    fn divide(sum: Halves, count: u32) -> Self {
        divide_down(sum, count).0 as u128
    }
}

impl Mean<Halves> for i128 {
    #[inline]
    fn widen(self) -> Halves {
        [self >> 64, (self as u64).into()]
    }

    #[inline]
    fn divide(sum: Halves, count: u32) -> Self {
        let (floor, inexact) = divide_down(sum, count);
        floor + i128::from(floor < 0 && inexact)
    }
}

/// Long division in base 2⁶⁴: the quotient rounded down, and whether anything remained.
fn divide_down([high, low]: Halves, count: u32) -> (i128, bool) {
    let count = i128::from(count);
    let rest = (high.rem_euclid(count) << 64).wrapping_add(low);
    ((high.div_euclid(count) << 64).wrapping_add(rest / count), rest % count != 0)
}

//! The built-in operators, each over operands and a target of one type.

use bytemuck::Pod;
use num_traits::{WrappingAdd, WrappingMul};

use super::float::{Float, Native};
use super::simd::{binary, unary};

/// `target = own ⊕ incoming`, in place if there is no `own`.
pub type Fold = fn(target: &mut [u8], own: Option<&[u8]>, incoming: &[u8]);

/// `target = source` multiplied or divided by a number, in place if there is no `source`.
pub type Scale = fn(target: &mut [u8], source: Option<&[u8]>, by: f64);

/// Defines a [`Fold`] from what it does to one pair of values.
macro_rules! folds {
    ($($name:ident $(<$T:ident: $bound:path>)? = |$a:ident, $b:ident| -> $lane:ty $body:block)*) => {$(
        pub fn $name $(<$T: Pod + $bound>)? (target: &mut [u8], own: Option<&[u8]>, incoming: &[u8]) {
            binary(target, own, incoming, |$a: $lane, $b: $lane| $body);
        }
    )*};
}

folds! {
    any = |a, b| -> u8 { u8::from(a | b != 0) }
    all = |a, b| -> u8 { u8::from((a != 0) & (b != 0)) }
    parity = |a, b| -> u8 { u8::from((a != 0) ^ (b != 0)) }

    // Bitwise operators do not care where one integer ends and the next begins.
    bit_and = |a, b| -> u8 { a & b }
    bit_or = |a, b| -> u8 { a | b }
    bit_xor = |a, b| -> u8 { a ^ b }

    // Wrapping arithmetic has the same bits for either sign, so unsigned types serve both.
    wrapping_sum<T: WrappingAdd> = |a, b| -> T { a.wrapping_add(&b) }
    wrapping_product<T: WrappingMul> = |a, b| -> T { a.wrapping_mul(&b) }
    min<T: Ord> = |a, b| -> T { a.min(b) }
    max<T: Ord> = |a, b| -> T { a.max(b) }

    float_sum<T: Native> = |a, b| -> T { (a + b).canonical() }
    float_product<T: Native> = |a, b| -> T { (a * b).canonical() }
    float_min<T: Float> = |a, b| -> T::Bits { choose::<T>(a, b, T::order(a) < T::order(b)) }
    float_max<T: Float> = |a, b| -> T::Bits { choose::<T>(a, b, T::order(a) > T::order(b)) }

    complex_product<T: Native> = |a, b| -> [T; 2] {
        [(a[0] * b[0] - a[1] * b[1]).canonical(), (a[0] * b[1] + a[1] * b[0]).canonical()]
    }
}

#[inline]
fn choose<T: Float>(a: T::Bits, b: T::Bits, a_wins: bool) -> T::Bits {
    let winner = if a_wins { a } else { b };
    if T::is_nan(a) | T::is_nan(b) { T::NAN } else { winner }
}

pub fn multiply<T: Native>(target: &mut [u8], source: Option<&[u8]>, factor: f64) {
    let factor = T::from_f64(factor);
    unary(target, source, move |value: T| (value * factor).canonical());
}

/// A true division: multiplying by the reciprocal would round twice.
pub fn divide<T: Native>(target: &mut [u8], source: Option<&[u8]>, divisor: f64) {
    let divisor = T::from_f64(divisor);
    unary(target, source, move |value: T| (value / divisor).canonical());
}

/// Makes every byte a valid `bool`.
pub fn truth(target: &mut [u8], source: Option<&[u8]>) {
    unary(target, source, |byte: u8| u8::from(byte != 0));
}

//! Each type's arithmetic. Floats are drawn so that no order of reduction rounds on the way.

use std::fmt::Debug;

use collectix::ReduceOp::{self, *};
use collectix::{Complex, DType, Element, F8E4M3, F8E5M2, bf16, f16};

use super::Random;

/// The factor stands for each rank's own.
pub const OPERATORS: [ReduceOp; 9] = [Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor, PreMulSum(1.0)];

/// The table in the documentation of `ReduceOp`.
pub fn accepts(dtype: DType, op: ReduceOp) -> bool {
    use DType::*;
    match dtype {
        Bool => !matches!(op, Avg | PreMulSum(_)),
        F8E4M3 | F8E5M2 | F16 | BF16 | F32 | F64 => !matches!(op, BitAnd | BitOr | BitXor),
        ComplexF32 | ComplexF64 => matches!(op, Sum | Avg | Product | PreMulSum(_)),
        _ => !matches!(op, PreMulSum(_)),
    }
}

pub fn factor(rank: usize) -> f64 {
    [0.5, 2.0, 1.0, 0.25, 1.5][rank % 5]
}

pub trait Number: Element + PartialEq + Debug {
    fn draw(random: &mut Random, op: ReduceOp) -> Self;
    /// Of one element from each rank, starting at rank 0.
    fn reduce(values: &[Self], op: ReduceOp) -> Self;
}

impl Number for bool {
    fn draw(random: &mut Random, _: ReduceOp) -> Self {
        random.below(2) == 1
    }

    fn reduce(values: &[Self], op: ReduceOp) -> Self {
        match (op, values.iter().filter(|&&value| value).count()) {
            (Sum | Max | BitOr, set) => set > 0,
            (Product | Min | BitAnd, set) => set == values.len(),
            (_, set) => set % 2 == 1,
        }
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn draw(random: &mut Random, op: ReduceOp) -> Self {
                let bits = u128::from(random.bits()) << 64 | u128::from(random.bits());
                // The reference's own sum must fit 128 bits.
                (if matches!(op, Avg) { bits >> 8 } else { bits }) as Self
            }

            fn reduce(values: &[Self], op: ReduceOp) -> Self {
                let combine: fn(Self, Self) -> Self = match op {
                    Sum | PreMulSum(_) => Self::wrapping_add,
                    Product => Self::wrapping_mul,
                    Min => Self::min,
                    Max => Self::max,
                    BitAnd => |a, b| a & b,
                    BitOr => |a, b| a | b,
                    BitXor => |a, b| a ^ b,
                    _ => return (values.iter().map(|&value| value as i128).sum::<i128>() / values.len() as i128) as Self,
                };
                values.iter().copied().reduce(combine).unwrap()
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);

fn draw_real(random: &mut Random, op: ReduceOp) -> f64 {
    match op {
        Product => random.pick(&[1.0, -1.0, 2.0, 0.5]),
        _ => random.below(17) as f64 - 8.0,
    }
}

fn reduce_real(values: &mut dyn ExactSizeIterator<Item = f64>, op: ReduceOp) -> f64 {
    let count = values.len() as f64;
    match op {
        Sum => values.sum(),
        Avg => values.sum::<f64>() / count,
        Product => values.product(),
        Min => values.fold(f64::INFINITY, f64::min),
        Max => values.fold(f64::NEG_INFINITY, f64::max),
        _ => values.enumerate().map(|(rank, value)| factor(rank) * value).sum(),
    }
}

macro_rules! floats {
    ($($type:ty: $narrow:expr, $widen:expr;)*) => {$(
        impl Number for $type {
            fn draw(random: &mut Random, op: ReduceOp) -> Self {
                $narrow(draw_real(random, op))
            }

            fn reduce(values: &[Self], op: ReduceOp) -> Self {
                $narrow(reduce_real(&mut values.iter().copied().map($widen), op))
            }
        }
    )*};
}

floats! {
    F8E4M3: F8E4M3::from_f64, |value| value.to_f64();
    F8E5M2: F8E5M2::from_f64, |value| value.to_f64();
    f16: f16::from_f64, f16::to_f64;
    bf16: bf16::from_f64, bf16::to_f64;
    f32: |value| value as f32, f64::from;
    f64: f64::from, f64::from;
}

macro_rules! complexes {
    ($($part:ty),*) => {$(
        impl Number for Complex<$part> {
            fn draw(random: &mut Random, op: ReduceOp) -> Self {
                Self::new(Number::draw(random, op), Number::draw(random, op))
            }

            fn reduce(values: &[Self], op: ReduceOp) -> Self {
                let (re, im): (Vec<_>, Vec<_>) = values.iter().map(|value| (value.re, value.im)).unzip();
                match op {
                    Product => values.iter().product(),
                    _ => Self::new(Number::reduce(&re, op), Number::reduce(&im, op)),
                }
            }
        }
    )*};
}

complexes!(f32, f64);

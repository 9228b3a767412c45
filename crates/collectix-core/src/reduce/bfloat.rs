//! Sums of `bf16` in one pass. Its conversions are so cheap that the stores between the steps of a
//! [widened](super::widened) reduction would take most of the time. The bits are the same.

use bytemuck::Pod;

use super::float::Native;
use super::narrow::Narrow;
use super::simd::{zip, zip_in_place};
use super::{Form, Operand};
use crate::dtype::bf16;

/// An element or a partial.
trait Summand: Pod {
    fn load(self, scale: f32) -> f32;
    fn store(sum: f32, divisor: f32) -> Self;
}

impl Summand for bf16 {
    #[inline]
    fn load(self, scale: f32) -> f32 {
        self.widen() * scale
    }

    #[inline]
    fn store(sum: f32, divisor: f32) -> Self {
        Self::round(if divisor == 1.0 { sum } else { sum / divisor })
    }
}

impl Summand for f32 {
    #[inline]
    fn load(self, _: f32) -> f32 {
        self
    }

    #[inline]
    fn store(sum: f32, _: f32) -> Self {
        sum.canonical()
    }
}

/// `target = own + incoming`, with the arguments of [`Widened::reduce`](super::widened::Widened::reduce).
pub fn sum(target: &mut [u8], divisor: Option<u32>, own: Option<Operand>, incoming: Operand, scale: f32) {
    let sum = match (divisor, incoming.form) {
        (Some(_), Form::Element) => sum_as::<bf16, bf16>,
        (Some(_), Form::Partial) => sum_as::<bf16, f32>,
        (None, Form::Element) => sum_as::<f32, bf16>,
        (None, Form::Partial) => sum_as::<f32, f32>,
    };
    sum(target, own, incoming.bytes, scale, divisor.unwrap_or(1) as f32 * scale);
}

fn sum_as<T: Summand, I: Summand>(
    target: &mut [u8],
    own: Option<Operand>,
    incoming: &[u8],
    scale: f32,
    divisor: f32,
) {
    let add = move |own: f32, incoming: I| T::store(own + incoming.load(scale), divisor);
    match own {
        None => zip_in_place(target, incoming, move |own: T, incoming| add(own.load(scale), incoming)),
        Some(Operand { bytes, form: Form::Element }) => {
            zip(target, bytes, incoming, move |own: bf16, incoming| add(own.load(scale), incoming));
        }
        Some(Operand { bytes, form: Form::Partial }) => zip(target, bytes, incoming, add),
    }
}

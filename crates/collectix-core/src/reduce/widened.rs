//! Reductions whose accumulator is wider than the element.
//!
//! Each step is widen, fold, finish, over blocks that stay in L1. So a type needs two conversions and shares
//! its folds, where fused loops would need one for every operator and every mix of forms.

use std::ops::Range;

use bytemuck::Pod;

use super::float::Native;
use super::fold::Fold;
use super::mean::Mean;
use super::narrow::Narrow;
use super::simd::map;
use super::{Form, Operand};

/// Bytes of accumulators in a block.
const BLOCK: usize = 4096;
/// The block for short operands, where zeroing a full one would take longer than the work.
const SHORT_BLOCK: usize = 256;

/// Aligned so that no vector straddles two cache lines.
#[repr(align(64))]
struct Block<const BYTES: usize>([u8; BYTES]);

/// The conversions from an element type to its accumulator and back. Integers ignore `scale`.
#[derive(Debug)]
pub struct Widening {
    element_size: usize,
    pub partial_size: usize,
    /// `partials = elements × scale`.
    pub widen: fn(partials: &mut [u8], elements: &[u8], scale: f32),
    /// `elements = partials ÷ (count × scale)`.
    finish: fn(elements: &mut [u8], partials: &[u8], count: u32, scale: f32),
}

impl Widening {
    pub const fn float<T: Narrow>() -> Self {
        Self {
            element_size: size_of::<T>(),
            partial_size: size_of::<f32>(),
            widen: |partials, elements, scale| {
                if scale == 1.0 {
                    let done = T::widen_in_hardware(partials, elements);
                    map(&mut partials[done * 4..], &elements[done * size_of::<T>()..], T::widen);
                } else {
                    map(partials, elements, move |element: T| (element.widen() * scale).canonical());
                }
            },
            finish: |elements, partials, count, scale| {
                let divisor = count as f32 * scale;
                let done = T::round_in_hardware(elements, partials, divisor);
                let (elements, partials) = (&mut elements[done * size_of::<T>()..], &partials[done * 4..]);
                if divisor == 1.0 {
                    map(elements, partials, T::round);
                } else {
                    map(elements, partials, move |partial: f32| T::round(partial / divisor));
                }
            },
        }
    }

    pub const fn integer<T: Mean<Sum>, Sum: Pod>() -> Self {
        Self {
            element_size: size_of::<T>(),
            partial_size: size_of::<Sum>(),
            widen: |partials, elements, _| map(partials, elements, T::widen),
            finish: |elements, partials, count, _| map(elements, partials, move |sum| T::divide(sum, count)),
        }
    }
}

/// An operator on accumulators, with the conversions around it.
#[derive(Clone, Copy, Debug)]
pub struct Widened {
    pub widening: &'static Widening,
    pub fold: Fold,
    /// A power of two that every partial carries, so that a sum stays in range until it is divided.
    pub scale: f32,
}

impl Widened {
    /// `target = own ⊕ incoming`, or just `own`; in place if there is no `own`.
    ///
    /// With a `divisor` the target is finished elements, and without one it is partials.
    pub fn reduce(
        &self,
        target: &mut [u8],
        divisor: Option<u32>,
        own: Option<Operand>,
        incoming: Option<Operand>,
    ) {
        let size = self.size_of(if divisor.is_some() { Form::Element } else { Form::Partial });
        // The sizes are powers of two, and a shift is much cheaper than a division.
        let count = target.len() >> size.trailing_zeros();
        if count * self.widening.partial_size <= SHORT_BLOCK {
            self.in_blocks::<SHORT_BLOCK>(count, target, divisor, own, incoming);
        } else {
            self.in_blocks::<BLOCK>(count, target, divisor, own, incoming);
        }
    }

    #[inline(never)] // Or the short case would pay for the long one's stack frame.
    fn in_blocks<const BYTES: usize>(
        &self,
        count: usize,
        target: &mut [u8],
        divisor: Option<u32>,
        own: Option<Operand>,
        incoming: Option<Operand>,
    ) {
        let Widening { element_size, partial_size, widen, finish } = *self.widening;
        let (mut sums, mut spare) = (Block([0; BYTES]), Block([0; BYTES]));
        let step = BYTES >> partial_size.trailing_zeros();

        let mut start = 0;
        while start < count {
            let block = start..count.min(start + step);
            start = block.end;
            let (sums, spare) =
                (&mut sums.0[..block.len() * partial_size], &mut spare.0[..block.len() * partial_size]);
            let incoming = incoming.map(|operand| match self.cut(operand, &block) {
                Operand { bytes, form: Form::Partial } => bytes,
                Operand { bytes, form: Form::Element } => {
                    widen(spare, bytes, self.scale);
                    &*spare
                }
            });
            let own = own.map(|operand| self.cut(operand, &block));
            match divisor {
                None => self.accumulate(&mut target[span(&block, partial_size)], own, incoming),
                Some(divisor) => {
                    let elements = &mut target[span(&block, element_size)];
                    let own = own.unwrap_or(Operand { bytes: elements, form: Form::Element });
                    self.accumulate(sums, Some(own), incoming);
                    finish(elements, sums, divisor, self.scale);
                }
            }
        }
    }

    /// `sums = own ⊕ incoming`, or just `own`; in place if there is no `own`.
    fn accumulate(&self, sums: &mut [u8], own: Option<Operand>, incoming: Option<&[u8]>) {
        let own = match own {
            Some(Operand { bytes, form: Form::Element }) => {
                (self.widening.widen)(sums, bytes, self.scale);
                None
            }
            partial => partial.map(|operand| operand.bytes),
        };
        match (own, incoming) {
            (own, Some(incoming)) => (self.fold)(sums, own, incoming),
            (Some(own), None) => sums.copy_from_slice(own),
            (None, None) => {}
        }
    }

    fn cut<'a>(&self, operand: Operand<'a>, block: &Range<usize>) -> Operand<'a> {
        Operand { bytes: &operand.bytes[span(block, self.size_of(operand.form))], ..operand }
    }

    fn size_of(&self, form: Form) -> usize {
        match form {
            Form::Element => self.widening.element_size,
            Form::Partial => self.widening.partial_size,
        }
    }
}

/// The bytes of a range of values that are `size` bytes each.
fn span(values: &Range<usize>, size: usize) -> Range<usize> {
    values.start * size..values.end * size
}

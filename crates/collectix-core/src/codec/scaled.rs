//! The block-scaled integer codecs.
//!
//! A block is a *step* and one integer *code* for each value, from `-LEVELS` to `LEVELS`. The step is a `bf16`, so
//! `code × step` is exact in `f32`.
//!
//! A block that holds a NaN or an infinity has the sign bit of its step set. Its finite values then have one level
//! fewer, `±LEVELS` stands for an infinity, and `-LEVELS - 1` for NaN.

use bytemuck::{Pod, Zeroable};

use super::{BLOCK, Values};

const HAS_NON_FINITE: u16 = 1 << 15;
/// Any subnormal is less than half of this, so a thread that flushes subnormals to zero makes the same codes.
const LEAST_STEP: f32 = 2.0 * f32::MIN_POSITIVE;
/// The bits of 2¹²⁰. No code times a smaller step can overflow.
const HUGE_STEP: u16 = (127 + 120) << 7;
/// Adding this to a small number rounds it to the nearest integer, and leaves that in the low bits of the sum.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

type Codes = [i8; BLOCK];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    step: u16,
    codes: Codes,
}

/// Byte `i` has the codes of values `i` and `i + 32`, so that packing needs no shuffle.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int4Block {
    step: u16,
    pairs: [i8; BLOCK / 2],
}

impl Int8Block {
    #[inline(always)]
    pub fn encode(values: Values) -> Self {
        let (step, codes) = quantize(&values, 127);
        Self { step, codes }
    }

    #[inline(always)]
    pub fn decode(self) -> Values {
        dequantize(self.step, &self.codes, 127)
    }
}

impl Int4Block {
    #[inline(always)]
    pub fn encode(values: Values) -> Self {
        let ((step, codes), mut pairs) = (quantize(&values, 7), [0; BLOCK / 2]);
        for (index, pair) in pairs.iter_mut().enumerate() {
            *pair = codes[index] & 0xf | codes[index + BLOCK / 2] << 4;
        }
        Self { step, pairs }
    }

    #[inline(always)]
    pub fn decode(self) -> Values {
        let mut codes = [0; BLOCK];
        for (index, &pair) in self.pairs.iter().enumerate() {
            (codes[index], codes[index + BLOCK / 2]) = (pair << 4 >> 4, pair >> 4);
        }
        dequantize(self.step, &codes, 7)
    }
}

#[inline(always)]
fn quantize(values: &Values, levels: i8) -> (u16, Codes) {
    // Magnitudes sort as their bits do, with the infinity and the NaNs at the top.
    let greatest = values.iter().fold(0, |greatest, value| value.abs().to_bits().max(greatest));
    if greatest >= f32::INFINITY.to_bits() {
        return quantize_non_finite(*values, levels);
    }
    // The step is rounded up, so that the greatest value stays within the levels.
    let step = (f32::from_bits(greatest) / f32::from(levels)).max(LEAST_STEP);
    let step = step.to_bits().div_ceil(1 << 16) as u16;
    let (per_step, mut codes) = (widen(step).recip(), [0; BLOCK]);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * per_step + ROUNDER).to_bits() as i8;
    }
    (step, codes)
}

#[cold]
fn quantize_non_finite(values: Values, levels: i8) -> (u16, Codes) {
    let (step, mut codes) =
        quantize(&values.map(|value| if value.is_finite() { value } else { 0.0 }), levels - 1);
    for (code, value) in codes.iter_mut().zip(values).filter(|(_, value)| !value.is_finite()) {
        *code = if value.is_nan() { -levels - 1 } else { value.signum() as i8 * levels };
    }
    (step | HAS_NON_FINITE, codes)
}

#[inline(always)]
fn dequantize(step: u16, codes: &Codes, levels: i8) -> Values {
    if step >= HUGE_STEP {
        return dequantize_unusual(step, *codes, levels);
    }
    let mut values = [0.0; BLOCK];
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = f32::from(code) * widen(step);
    }
    values
}

/// For a block that has values which are not finite, or which may have been rounded past the end of `f32`.
#[cold]
fn dequantize_unusual(step: u16, codes: Codes, levels: i8) -> Values {
    let has_non_finite = step & HAS_NON_FINITE != 0;
    codes.map(|code| match code {
        _ if has_non_finite && code < -levels => f32::NAN,
        _ if has_non_finite && code.abs() == levels => f32::from(code) * f32::INFINITY,
        _ => (f32::from(code) * widen(step & !HAS_NON_FINITE)).clamp(f32::MIN, f32::MAX),
    })
}

#[inline(always)]
fn widen(step: u16) -> f32 {
    f32::from_bits(u32::from(step) << 16)
}

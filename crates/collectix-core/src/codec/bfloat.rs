//! The `bf16` codec. Unlike a conversion to that type, it never rounds a finite value to an infinity.

use bytemuck::{Pod, Zeroable};

use super::{BLOCK, Values};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
const GREATEST: u32 = INFINITY - (1 << 16);
const NAN: u16 = 0x7fc0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16Block([u16; BLOCK]);

impl Bf16Block {
    #[inline(always)]
    pub fn encode(values: Values) -> Self {
        let mut codes = [0; BLOCK];
        for (code, value) in codes.iter_mut().zip(&values) {
            let (sign, magnitude) = (value.to_bits() & SIGN, value.to_bits() & !SIGN);
            let clamped = if magnitude < INFINITY { magnitude.min(GREATEST) } else { INFINITY };
            let nearest_even = clamped + 0x7fff + (clamped >> 16 & 1);
            *code = if magnitude > INFINITY { NAN } else { ((sign | nearest_even) >> 16) as u16 };
        }
        Self(codes)
    }

    #[inline(always)]
    pub fn decode(self) -> Values {
        let mut values = [0.0; BLOCK];
        for (value, &code) in values.iter_mut().zip(&self.0) {
            *value = f32::from_bits(u32::from(code) << 16);
        }
        values
    }
}

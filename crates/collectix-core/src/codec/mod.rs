//! The codecs of a compressed reduction, and their kernels.
//!
//! - A codec rounds a *block* of 64 values at a time, and no value affects another block.
//! - A finite value stays finite. A NaN stays a NaN, and an infinity keeps its sign.
//! - The kernels give the same bits at every SIMD level, and no bit pattern from a peer causes a panic.

mod bfloat;
mod scaled;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use self::bfloat::Bf16Block;
use self::scaled::{Int4Block, Int8Block};
use crate::name::{self, UnknownName};
use crate::reduce::simd::map;

/// How many values share a scale. Blocks start at multiples of this, in a buffer or in a rank's part of it.
pub const BLOCK: usize = 64;

type Values = [f32; BLOCK];

/// How a compressed all-reduce or reduce-scatter rounds the values that it sends.
///
/// The integer codecs cut a buffer into blocks of 64 values. Each block is sent as multiples of one step, which is chosen
/// so that the block's greatest finite magnitude just fits. Names parse and print in lower case, such as `int8`.
///
/// | codec | bytes for 64 values | error of one rounding, at most |
/// | --- | --- | --- |
/// | `Bf16` | 128 | 1/256 of the value's own magnitude |
/// | `Int8` | 66 | 1/250 of the block's greatest finite magnitude |
/// | `Int4` | 34 | 1/13 of the same, or 1/11 if the block has a NaN or an infinity |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[repr(u8)]
pub enum Codec {
    /// Each value keeps 8 significant bits.
    Bf16 = 1,
    /// Each value becomes a multiple of its block's step, from -127 to 127.
    Int8,
    /// Each value becomes a multiple of its block's step, from -7 to 7.
    Int4,
}

impl Codec {
    /// Every codec.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Int8, Self::Int4];

    /// The greatest error of one rounding of finite values, as a share of their block's greatest magnitude.
    #[doc(hidden)]
    pub fn relative_error(self) -> f64 {
        match self {
            Self::Bf16 => 1.0 / 256.0,
            Self::Int8 => 1.0 / 250.0,
            Self::Int4 => 1.0 / 13.0,
        }
    }

    pub(crate) fn block_bytes(self) -> usize {
        match self {
            Self::Bf16 => size_of::<Bf16Block>(),
            Self::Int8 => size_of::<Int8Block>(),
            Self::Int4 => size_of::<Int4Block>(),
        }
    }

    /// The bytes that hold so many values. A last block that is not full is padded.
    #[doc(hidden)]
    pub fn encoded_bytes(self, values: usize) -> usize {
        values.div_ceil(BLOCK) * self.block_bytes()
    }

    /// Both slices hold the same number of whole blocks.
    #[doc(hidden)]
    pub fn encode(self, codes: &mut [u8], values: &[f32]) {
        let values = bytemuck::cast_slice(values);
        match self {
            Self::Bf16 => map(codes, values, Bf16Block::encode),
            Self::Int8 => map(codes, values, Int8Block::encode),
            Self::Int4 => map(codes, values, Int4Block::encode),
        }
    }

    /// Both slices hold the same number of whole blocks.
    #[doc(hidden)]
    pub fn decode(self, values: &mut [f32], codes: &[u8]) {
        let values = bytemuck::cast_slice_mut(values);
        match self {
            Self::Bf16 => map(values, codes, Bf16Block::decode),
            Self::Int8 => map(values, codes, Int8Block::decode),
            Self::Int4 => map(values, codes, Int4Block::decode),
        }
    }
}

impl FromStr for Codec {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        name::parse("codec", Self::ALL, text)
    }
}

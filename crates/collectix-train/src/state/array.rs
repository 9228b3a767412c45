//! A tensor in host memory, as little-endian bytes.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use collectix::{bf16, f16};
use safetensors::{Dtype, View};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::refuse;
use crate::large_vec::LargeVec;
use crate::{Error, Result};

/// Clones and slices share their memory.
#[derive(Clone)]
pub(crate) struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

/// The type in which a checkpoint stores the type that candle, burn or collectix calls `name`.
pub(crate) fn stored_dtype(name: &str) -> Result<Dtype> {
    Ok(match name {
        "f64" => Dtype::F64,
        "f32" | "flex32" => Dtype::F32,
        "f16" => Dtype::F16,
        "bf16" => Dtype::BF16,
        "f8e4m3" => Dtype::F8_E4M3,
        "i64" => Dtype::I64,
        "i32" => Dtype::I32,
        "i16" => Dtype::I16,
        "i8" => Dtype::I8,
        "u64" => Dtype::U64,
        "u32" | "bool(u32)" => Dtype::U32,
        "u16" => Dtype::U16,
        "u8" => Dtype::U8,
        "bool" | "bool(u8)" => Dtype::BOOL,
        _ => refuse!("a tensor of {name} can be neither saved nor sent to a newcomer"),
    })
}

impl Array {
    pub fn new(dtype: Dtype, shape: Vec<usize>, bytes: Vec<u8>) -> Self {
        Self { dtype, shape, bytes: LargeVec::from(bytes).into() }
    }

    /// Rounds to `dtype` if that is a 16-bit type, and otherwise keeps `f32`.
    pub fn from_f32(dtype: Dtype, shape: Vec<usize>, values: &[f32]) -> Self {
        fn encode<const N: usize>(values: &[f32], bytes: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
            Vec::from_iter(values.iter().map(|&value| bytes(value))).into_flattened()
        }
        match dtype {
            Dtype::F16 => Self::new(dtype, shape, encode(values, |value| f16::from_f32(value).to_le_bytes())),
            Dtype::BF16 => {
                Self::new(dtype, shape, encode(values, |value| bf16::from_f32(value).to_le_bytes()))
            }
            _ => Self::new(Dtype::F32, shape, encode(values, f32::to_le_bytes)),
        }
    }

    pub fn to_f32(&self) -> Result<Vec<f32>> {
        fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&bytes| value(bytes)).collect()
        }
        Ok(match self.dtype {
            Dtype::F32 => decode(&self.bytes, f32::from_le_bytes),
            Dtype::F16 => decode(&self.bytes, |bytes| f16::from_le_bytes(bytes).into()),
            Dtype::BF16 => decode(&self.bytes, |bytes| bf16::from_le_bytes(bytes).into()),
            other => refuse!("a tensor of {other} does not fit f32"),
        })
    }

    /// The bytes of a value in CBOR, which keeps every bit of a float.
    pub fn from_value(value: &impl Serialize) -> Result<Self> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes).map_err(Error::tensor)?;
        Ok(Self::new(Dtype::U8, vec![bytes.len()], bytes))
    }

    pub fn to_value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        ciborium::from_reader(&self.bytes[..])
            .or_else(|error| refuse!("the value {name:?} was saved from another type: {error}"))
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where these elements lie in the bytes.
    pub fn byte_range(&self, elements: Range<usize>) -> Range<usize> {
        let size = self.dtype.bitsize() / 8;
        size * elements.start..size * elements.end
    }

    /// Some of the flattened elements.
    pub fn slice(&self, elements: Range<usize>) -> Self {
        Self {
            dtype: self.dtype,
            shape: vec![elements.len()],
            bytes: self.bytes.slice(self.byte_range(elements)),
        }
    }
}

impl View for &Array {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.bytes[..].into()
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

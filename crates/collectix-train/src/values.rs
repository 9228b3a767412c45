//! Weights and gradients, wherever they are.

use std::borrow::Cow;
use std::iter::zip;

use collectix::device::DeviceBuffer;
use collectix::{DType, Element, bf16, f16};

use crate::error::refuse;
use crate::{Error, Result};

/// The elements of a weight or a gradient: a slice, `Vec` or [`DeviceBuffer`] of `f32`, `f16` or `bf16`.
/// Implement it to pass a tensor of your own.
///
/// A device buffer is copied on its device's default stream, and the host waits for the copy. If another
/// stream writes the buffer, synchronise that stream first.
pub trait Values: Send {
    /// The type in which the elements are stored.
    fn dtype(&self) -> DType;

    /// How many elements there are.
    fn element_count(&self) -> usize;

    /// The elements, on the host.
    fn to_f32(&self) -> Result<Cow<'_, [f32]>>;

    /// Overwrites the elements, rounding if they are narrower. It fails if the counts differ.
    fn copy_from_f32(&mut self, values: &[f32]) -> Result<()>;
}

/// A type that `f32` holds exactly.
pub trait Float: Element + Into<f32> {
    fn round(value: f32) -> Self;

    fn widen(values: Cow<'_, [Self]>) -> Cow<'_, [f32]> {
        values.iter().map(|&value| value.into()).collect()
    }

    fn narrow(values: &[f32]) -> Cow<'_, [Self]> {
        values.iter().map(|&value| Self::round(value)).collect()
    }
}

impl Float for f32 {
    fn round(value: f32) -> Self {
        value
    }

    fn widen(values: Cow<'_, [f32]>) -> Cow<'_, [f32]> {
        values
    }

    fn narrow(values: &[f32]) -> Cow<'_, [f32]> {
        values.into()
    }
}

impl Float for f16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Float for bf16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl<T: Float> Values for [T] {
    fn dtype(&self) -> DType {
        T::DTYPE
    }

    fn element_count(&self) -> usize {
        self.len()
    }

    fn to_f32(&self) -> Result<Cow<'_, [f32]>> {
        Ok(T::widen(self.into()))
    }

    fn copy_from_f32(&mut self, values: &[f32]) -> Result<()> {
        check_fit(values, self.len())?;
        zip(self, values).for_each(|(element, &value)| *element = T::round(value));
        Ok(())
    }
}

impl<T: Float> Values for DeviceBuffer<T> {
    fn dtype(&self) -> DType {
        T::DTYPE
    }

    fn element_count(&self) -> usize {
        self.len()
    }

    fn to_f32(&self) -> Result<Cow<'_, [f32]>> {
        Ok(T::widen(self.to_vec().map_err(Error::tensor)?.into()))
    }

    fn copy_from_f32(&mut self, values: &[f32]) -> Result<()> {
        check_fit(values, self.len())?;
        self.copy_from_slice(&T::narrow(values)).map_err(Error::tensor)
    }
}

macro_rules! by_dereference {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Values for $type {
            fn dtype(&self) -> DType {
                (**self).dtype()
            }

            fn element_count(&self) -> usize {
                (**self).element_count()
            }

            fn to_f32(&self) -> Result<Cow<'_, [f32]>> {
                (**self).to_f32()
            }

            fn copy_from_f32(&mut self, values: &[f32]) -> Result<()> {
                (**self).copy_from_f32(values)
            }
        }
    )*};
}

by_dereference!([T: Float] Vec<T>, [V: Values + ?Sized] Box<V>, [V: Values + ?Sized] &mut V);

fn check_fit(values: &[f32], room: usize) -> Result<()> {
    if values.len() != room {
        refuse!("{} values do not fit a buffer of {room}", values.len());
    }
    Ok(())
}

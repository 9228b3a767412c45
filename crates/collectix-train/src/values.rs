//! Weights and gradients, wherever they are.

use std::borrow::Cow;
use std::iter::zip;
use std::ops::Range;

use collectix::device::DeviceBuffer;
use collectix::{DType, Element, bf16, f16};

use crate::error::refuse;
use crate::large_vec::LargeVec;
use crate::pace::{Pacer, slices};
use crate::{Error, Result};

/// The elements of a weight or a gradient: a slice, `Vec` or [`DeviceBuffer`] of `f32`, `f16` or `bf16`.
/// Implement it to pass a tensor of your own.
///
/// The synchroniser's futures convert a slice or a `Vec` a little at a time. Any other type is only borrowed and
/// offers only whole copies, so each is converted in one call on the polling thread. A device buffer is copied on its
/// device's default stream, and that thread waits for the copy. If another stream writes the buffer, synchronise that
/// stream first.
pub trait Values: Send {
    /// The type in which the elements are stored.
    fn dtype(&self) -> DType;

    /// How many elements there are.
    fn element_count(&self) -> usize;

    /// The elements, on the host.
    fn to_f32(&self) -> Result<Cow<'_, [f32]>>;

    /// Overwrites the elements, rounding if they are narrower. It fails if the counts differ.
    fn copy_from_f32(&mut self, values: &[f32]) -> Result<()>;

    /// Fills `target` with the elements from `start` on. Returns false if the type cannot be read in parts.
    #[doc(hidden)]
    fn read_part(&self, _start: usize, _target: &mut [f32]) -> bool {
        false
    }

    /// Overwrites the elements from `start` on. Returns false if the type cannot be written in parts.
    #[doc(hidden)]
    fn write_part(&mut self, _start: usize, _values: &[f32]) -> bool {
        false
    }
}

/// Fills `target` with the elements of `source` from `start` on.
///
/// `source` is borrowed mutably so that the future is `Send` for weights that are not `Sync`.
pub(crate) async fn read(
    source: &mut impl Values,
    start: usize,
    target: &mut [f32],
    pacer: &mut Pacer,
) -> Result<()> {
    let len = target.len();
    for slice in slices(len) {
        if !source.read_part(start + slice.start, &mut target[slice.clone()]) {
            let whole = source.to_f32()?;
            check_fit(&whole, source.element_count())?;
            let copy = |slice: Range<usize>| target[slice.clone()].copy_from_slice(&whole[start..][slice]);
            pacer.for_slices(len, copy).await;
            if let Cow::Owned(whole) = whole {
                drop(LargeVec::from(whole));
            }
            break;
        }
        pacer.spend(slice.len()).await;
    }
    Ok(())
}

/// Overwrites all of `target`.
pub(crate) async fn write(target: &mut impl Values, values: &[f32], pacer: &mut Pacer) -> Result<()> {
    for slice in slices(values.len()) {
        if !target.write_part(slice.start, &values[slice.clone()]) {
            target.copy_from_f32(values)?;
            pacer.spend(values.len()).await;
            break;
        }
        pacer.spend(slice.len()).await;
    }
    Ok(())
}

/// A type that `f32` holds exactly.
pub trait Float: Element + Into<f32> {
    fn round(value: f32) -> Self;

    fn narrow_into(targets: &mut [Self], values: &[f32]) {
        zip(targets, values).for_each(|(target, &value)| *target = Self::round(value));
    }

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
        T::narrow_into(self, values);
        Ok(())
    }

    fn read_part(&self, start: usize, target: &mut [f32]) -> bool {
        zip(target, &self[start..]).for_each(|(target, &element)| *target = element.into());
        true
    }

    fn write_part(&mut self, start: usize, values: &[f32]) -> bool {
        T::narrow_into(&mut self[start..], values);
        true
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

            fn read_part(&self, start: usize, target: &mut [f32]) -> bool {
                (**self).read_part(start, target)
            }

            fn write_part(&mut self, start: usize, values: &[f32]) -> bool {
                (**self).write_part(start, values)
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

//! Borrowed elements, in host or device memory.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use collectix_device::{Device, DeviceBuffer};

use crate::Element;

/// What a [`Buffer`](super::Buffer) shows a call. Get one from a slice with `into()`, or from another buffer.
pub struct Elements<'a, T>(Location<&'a [T]>);

/// What a [`BufferMut`](super::BufferMut) shows a call.
pub struct ElementsMut<'a, T>(Location<&'a mut [T]>);

enum Location<S> {
    Host(S),
    Device(OnDevice, PhantomData<S>),
    /// So many elements, of a call that is only being timed.
    Nowhere(usize),
}

/// Elements that the host cannot touch.
#[derive(Clone)]
pub(crate) struct OnDevice {
    pub device: Device,
    pub address: usize,
    pub len: usize,
}

impl OnDevice {
    pub(super) fn of<T: Element>(buffer: &DeviceBuffer<T>) -> Self {
        Self {
            device: buffer.device().clone(),
            address: buffer.as_ptr().expose_provenance(),
            len: buffer.len(),
        }
    }
}

impl<'a, T: Element> Elements<'a, T> {
    /// For a timing-only simulation, in which no call looks at its elements.
    #[doc(hidden)]
    pub fn nowhere(len: usize) -> Self {
        Self(Location::Nowhere(len))
    }

    /// The elements must be allocated, and not written, for as long as `'a`.
    pub(super) fn on_device(elements: OnDevice) -> Self {
        Self(Location::Device(elements, PhantomData))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Location::Host(slice) => slice.len(),
            Location::Device(elements, _) => elements.len,
            Location::Nowhere(len) => *len,
        }
    }

    /// Empty if they are on a device.
    #[inline]
    pub(crate) fn host_bytes(self) -> &'a [u8] {
        match self.0 {
            Location::Host(slice) => bytemuck::cast_slice(slice),
            Location::Device(..) | Location::Nowhere(_) => &[],
        }
    }

    #[inline]
    pub(crate) fn device(self) -> Option<OnDevice> {
        self.0.device()
    }
}

impl<'a, T: Element> ElementsMut<'a, T> {
    /// For a timing-only simulation, in which no call looks at its elements.
    #[doc(hidden)]
    pub fn nowhere(len: usize) -> Self {
        Self(Location::Nowhere(len))
    }

    /// The elements must be allocated, and not otherwise used, for as long as `'a`.
    pub(super) fn on_device(elements: OnDevice) -> Self {
        Self(Location::Device(elements, PhantomData))
    }

    /// Empty if they are on a device. Only for the engine and the kernels, which leave every `bool` that
    /// they write as 0 or 1.
    #[inline]
    pub(crate) fn host_bytes(self) -> &'a mut [u8] {
        let Location::Host(slice) = self.0 else { return &mut [] };
        // SAFETY: elements have no padding, and any bytes make one, save for `bool` as said above.
        unsafe { std::slice::from_raw_parts_mut(slice.as_mut_ptr().cast(), size_of_val(slice)) }
    }

    #[inline]
    pub(crate) fn device(self) -> Option<OnDevice> {
        self.0.device()
    }
}

impl<S> Location<S> {
    #[inline]
    fn device(self) -> Option<OnDevice> {
        match self {
            Self::Host(_) | Self::Nowhere(_) => None,
            Self::Device(elements, _) => Some(elements),
        }
    }
}

impl<'a, T> From<&'a [T]> for Elements<'a, T> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        Self(Location::Host(slice))
    }
}

impl<'a, T> From<&'a mut [T]> for ElementsMut<'a, T> {
    #[inline]
    fn from(slice: &'a mut [T]) -> Self {
        Self(Location::Host(slice))
    }
}

//! Memory and streams that PyTorch uses.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use collectix::device::{self, Device, DeviceBuffer};
use collectix::{Buffer, BufferMut, Elements, ElementsMut, ForeignBuffer, SharedBuffer};
use pyo3::prelude::*;

use crate::error::backend_error;
use crate::tensor::Span;

/// One of PyTorch's streams, which also says on which GPU a call's memory is.
#[pyclass(frozen, module = "collectix._native")]
pub struct Stream(pub device::Stream);

#[pymethods]
impl Stream {
    #[staticmethod]
    fn hip(ordinal: usize, handle: usize) -> PyResult<Self> {
        Ok(Self::of(&Device::hip(ordinal).map_err(backend_error)?, handle))
    }

    #[staticmethod]
    fn cuda(ordinal: usize, handle: usize) -> PyResult<Self> {
        Ok(Self::of(&Device::cuda(ordinal).map_err(backend_error)?, handle))
    }
}

impl Stream {
    fn of(device: &Device, handle: usize) -> Self {
        // SAFETY: PyTorch never destroys a stream, and the owner of an external one must keep it for PyTorch too.
        Self(unsafe { device::Stream::from_raw(device, with_exposed_provenance_mut(handle)) })
    }
}

/// Memory that the ranks of a host read in place. Python makes tensors of it, and reuses it when they have been freed.
#[pyclass(frozen, module = "collectix._native")]
pub struct Block {
    #[pyo3(get)]
    address: usize,
    _memory: SharedBuffer<u8>,
}

impl From<SharedBuffer<u8>> for Block {
    fn from(mut memory: SharedBuffer<u8>) -> Self {
        Self { address: memory.as_mut_ptr().expose_provenance(), _memory: memory }
    }
}

pub enum Bytes {
    Host(ForeignBuffer<u8>),
    Device(DeviceBuffer<u8>),
}

impl Bytes {
    /// The owner may be dropped on any thread. PyO3 then releases it when Python next calls this module.
    pub fn new(Span { owner, extent }: Span, device: Option<&Device>) -> Self {
        let (start, len) = (with_exposed_provenance_mut(extent.start), extent.len());
        // SAFETY: a span lies within its owner, and `Memory` has checked that nothing which the
        // call writes overlaps another span. As with any backend, the program leaves them alone meanwhile.
        unsafe {
            match device {
                None => Self::Host(ForeignBuffer::new(start, len, owner)),
                Some(device) => Self::Device(DeviceBuffer::from_raw(device, start, len, owner)),
            }
        }
    }
}

impl Buffer for Bytes {
    type Element = u8;

    fn elements(&self) -> Elements<'_, u8> {
        match self {
            Self::Host(buffer) => buffer.elements(),
            Self::Device(buffer) => buffer.elements(),
        }
    }
}

impl BufferMut for Bytes {
    fn elements_mut(&mut self) -> ElementsMut<'_, u8> {
        match self {
            Self::Host(buffer) => buffer.elements_mut(),
            Self::Device(buffer) => buffer.elements_mut(),
        }
    }
}

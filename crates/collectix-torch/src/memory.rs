//! Presents a call's tensors as the library's buffers.
//!
//! The library needs each to be contiguous, and whatever it writes to overlap nothing else. A tensor that falls
//! short is replaced by a copy, and only such a one.

use collectix::DType;
use collectix::device::Stream;
use pyo3::prelude::*;

use crate::buffer::Bytes;
use crate::call::Step;
use crate::error::backend_error;
use crate::gpu::Gpu;
use crate::tensor::{self, Extent, Span, Tensor};

/// The tensors of one call.
#[derive(Clone, Copy)]
pub struct Tensors<'a, 'py> {
    pub inputs: &'a [Tensor<'py>],
    pub outputs: &'a [Tensor<'py>],
    /// False for the root of a broadcast, whose output is only read.
    pub is_written: bool,
    pub is_reduced: bool,
}

pub struct Memory {
    pub dtype: DType,
    pub gpu: Option<Gpu>,
    /// PyTorch's current stream, if the tensors are on a GPU.
    pub stream: Option<Stream>,
    pub inputs: Vec<Bytes>,
    pub outputs: Vec<Bytes>,
    /// The size of all the buffers.
    pub bytes: usize,
    /// The tensors' own bytes that the library writes, in ascending order.
    pub written: Vec<Extent>,
    pub has_copies: bool,
    /// These bring the results from the copies to their tensors.
    pub write_backs: Vec<Step>,
}

impl<'a, 'py> Tensors<'a, 'py> {
    pub fn iter(&self) -> impl Iterator<Item = &'a Tensor<'py>> + Clone + use<'a, 'py> {
        self.inputs.iter().chain(self.outputs)
    }
}

impl Memory {
    pub fn of(tensors: Tensors) -> PyResult<Self> {
        let gpu = Gpu::of(tensors.iter())?;
        let mut memory = Self {
            stream: gpu.as_ref().map(|gpu| Python::attach(|py| gpu.current_stream(py))).transpose()?,
            gpu,
            dtype: tensor::common_type(tensors.iter(), tensors.is_reduced)?,
            inputs: Vec::new(),
            outputs: Vec::new(),
            bytes: 0,
            written: Vec::new(),
            has_copies: false,
            write_backs: Vec::new(),
        };
        for output in tensors.outputs {
            let buffer = memory.buffer(output, tensors.is_written)?;
            memory.outputs.push(buffer);
        }
        for input in tensors.inputs {
            let buffer = memory.buffer(input, false)?;
            memory.inputs.push(buffer);
        }
        Ok(memory)
    }

    fn buffer(&mut self, tensor: &Tensor, is_written: bool) -> PyResult<Bytes> {
        let span = match tensor::span(tensor, self.dtype)?.filter(|span| !self.overlaps_written(&span.extent))
        {
            Some(span) if is_written && !span.extent.is_empty() => {
                let place = self.written.partition_point(|written| written.start < span.extent.start);
                self.written.insert(place, span.extent.clone());
                span
            }
            Some(span) => span,
            None => self.copy(tensor, is_written)?,
        };
        self.bytes += span.extent.len();
        Ok(Bytes::new(span, self.stream.as_ref().map(Stream::device)))
    }

    #[cold]
    fn copy(&mut self, tensor: &Tensor, is_written: bool) -> PyResult<Span> {
        let copies = tensor.py().import("collectix._copies")?;
        let copy = copies.call_method1("contiguous_copy", (tensor,))?;
        if is_written {
            self.write_backs.push(copies.call_method1("write_back", (tensor, &copy))?.unbind());
        }
        self.has_copies = true;
        tensor::span(&copy, self.dtype)?
            .ok_or_else(|| backend_error("this call takes tensors that have values in memory"))
    }

    fn overlaps_written(&self, extent: &Extent) -> bool {
        let earlier = &self.written[..self.written.partition_point(|written| written.start < extent.end)];
        !extent.is_empty() && earlier.last().is_some_and(|written| written.end > extent.start)
    }
}

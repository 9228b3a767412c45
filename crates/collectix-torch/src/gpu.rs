//! The GPU that has a call's tensors, and PyTorch's streams on it.

use collectix::device::Stream;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::buffer;
use crate::tensor::{self, Tensor};

/// A `torch.device` that is not the host.
pub struct Gpu(pub Py<PyAny>);

fn devices(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("collectix._devices").map(Bound::unbind))?.bind(py))
}

impl Gpu {
    /// Returns `None` if all the tensors are on the host.
    pub fn of<'a, 'py: 'a>(tensors: impl Iterator<Item = &'a Tensor<'py>> + Clone) -> PyResult<Option<Self>> {
        for tensor in tensors.clone() {
            if !tensor::is_on_host(tensor)? {
                let (py, tensors) = (tensor.py(), Vec::from_iter(tensors));
                return Ok(Some(Self(
                    devices(py)?.call_method1(intern!(py, "common_device"), (tensors,))?.unbind(),
                )));
            }
        }
        Ok(None)
    }

    pub fn current_stream(&self, py: Python) -> PyResult<Stream> {
        let stream = devices(py)?.call_method1(intern!(py, "current_stream"), (&self.0,))?;
        Ok(stream.cast::<buffer::Stream>()?.get().0.clone())
    }
}

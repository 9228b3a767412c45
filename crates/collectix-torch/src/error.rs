//! Our errors as PyTorch's.

use std::fmt::Display;
use std::sync::Arc;

use collectix::{Error, ErrorKind};
use pyo3::prelude::*;

pyo3::import_exception!(torch.distributed, DistBackendError);

pub fn backend_error(why: impl Display) -> PyErr {
    DistBackendError::new_err(why.to_string())
}

/// Marks a refusal that the library knows of, so that the Python half does not report it.
pub fn reported(py: Python, error: PyErr) -> PyErr {
    error.value(py).setattr("_is_reported", true).err().unwrap_or(error)
}

/// What is added to every error of a group.
pub type Legend = Arc<str>;

/// The whole message, and the remedy where that differs in PyTorch.
pub fn translate(error: &Error, legend: &str) -> PyErr {
    let remedy = match error.kind() {
        ErrorKind::Timeout => "\n  the timeout is that of init_process_group, new_group or set_timeout",
        _ => "",
    };
    backend_error(format_args!("{error}{remedy}{legend}"))
}

//! Joining, and starting calls.

use std::time::Duration;

use collectix::untyped::{SourceLine, Table, Untyped};
use collectix::{Builder, DType};
use pyo3::prelude::*;

use crate::call::Call;
use crate::error::{Legend, backend_error, translate};
use crate::memory::{Bytes, Span, Stream};
use crate::operation::{Operation, Operator};
use crate::store;

/// A line of the user's program. It is never freed, so make one for each line and not for each call.
#[pyclass(frozen, module = "collectix._native")]
pub struct Line(&'static SourceLine);

#[pymethods]
impl Line {
    #[new]
    fn new(file: String, number: u32) -> Self {
        Self(Box::leak(Box::new(SourceLine(file, number))))
    }
}

/// A membership, which ends when this is freed and its calls have ended.
#[pyclass(frozen, module = "collectix._native")]
pub struct Group(collectix::Group, Legend);

#[pymethods]
impl Group {
    #[staticmethod]
    fn join(
        store: &Bound<PyAny>,
        rank: usize,
        size: usize,
        timeout: Duration,
        legend: &str,
    ) -> PyResult<Self> {
        let legend = Legend::from(legend);
        Ok(Self(store::join(store, Builder::new().rank(rank, size).timeout(timeout), &legend)?, legend))
    }

    fn subgroup(&self, ranks: Vec<usize>) -> PyResult<Self> {
        let group = self.0.new_group(&ranks).wait().map_err(|error| translate(&error, &self.1))?;
        Ok(Self(group, self.1.clone()))
    }

    fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.with_timeout(timeout), self.1.clone())
    }

    fn abort(&self) {
        self.0.abort();
    }

    /// Notes a collective that the Python half has refused.
    fn refuse(&self, why: &str, line: &Line) {
        Untyped::new(self.0.clone(), DType::U8, line.0).refuse(why);
    }

    /// Fails the group for want of this many bytes, and raises the error.
    fn fail_for_memory(&self, bytes: usize, line: &Line) -> PyResult<()> {
        Err(translate(&Untyped::new(self.0.clone(), DType::U8, line.0).fail_for_memory(bytes), &self.1))
    }

    /// With a stream, all the memory is on its device, and the call starts after what is queued there.
    fn start(
        &self,
        operation: &Bound<Operation>,
        dtype: &str,
        inputs: Vec<Span>,
        outputs: Vec<Span>,
        stream: Option<&Stream>,
        line: &Line,
    ) -> PyResult<Call> {
        let group = stream.map_or_else(|| self.0.clone(), |stream| self.0.after(&stream.0));
        let calls = Untyped::new(group, parse(dtype)?, line.0);
        let device = stream.map(|stream| stream.0.device());
        let [inputs, outputs] =
            [inputs, outputs].map(|spans| spans.into_iter().map(|span| Bytes::new(span, device)).collect());
        let (py, operation) = (operation.py(), operation.get());
        py.detach(|| Call::new(operation.start(&calls, inputs, outputs), &self.1))
    }

    /// `shape` has the sparse dimensions, and then the width of a row.
    fn start_sparse(
        &self,
        op: &Bound<Operator>,
        dtype: &str,
        shape: Vec<u64>,
        indices: &[u8],
        values: &[u8],
        line: &Line,
    ) -> PyResult<Call> {
        let calls = Untyped::new(self.0.clone(), parse(dtype)?, line.0);
        let indices: Vec<u64> = indices.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        let width = shape.last().map_or(0, |&width| width as usize);
        let (py, op) = (op.py(), op.get().0);
        py.detach(|| {
            Call::new(
                calls.all_reduce_sparse(Table { shape: &shape, width, indices: &indices, values }, op),
                &self.1,
            )
        })
    }
}

fn parse(dtype: &str) -> PyResult<DType> {
    dtype.parse().map_err(backend_error)
}

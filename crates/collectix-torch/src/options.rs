//! Reads the options that PyTorch passes with a collective.

use std::time::Duration;

use collectix::ReduceOp;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDelta;

use crate::error::backend_error;

/// One of `AllreduceOptions`, `BroadcastOptions` and their like.
pub type Options<'py> = Bound<'py, PyAny>;

pub fn operator(options: &Options) -> PyResult<ReduceOp> {
    let op = options.getattr(intern!(options.py(), "reduceOp"))?;
    // An operator hashes to its number in `RedOpType`, and that is several times quicker to get than its name.
    Ok(match op.hash()? {
        0 => ReduceOp::Sum,
        1 => ReduceOp::Avg,
        2 => ReduceOp::Product,
        3 => ReduceOp::Min,
        4 => ReduceOp::Max,
        5 => ReduceOp::BitAnd,
        6 => ReduceOp::BitOr,
        7 => ReduceOp::BitXor,
        // Older versions show the factor only to `pickle`.
        8 => ReduceOp::PreMulSum(op.call_method0("__getstate__")?.get_item(1)?.extract()?),
        _ => return Err(backend_error(format_args!("collectix has no operator {}", op.getattr("op")?))),
    })
}

/// The call's own timeout, if it has one.
pub fn timeout(options: &Options) -> PyResult<Option<Duration>> {
    limit(&options.getattr(intern!(options.py(), "timeout"))?)
}

/// A `timedelta` as a limit. PyTorch says that there is none by zero, or by less.
pub fn limit(timeout: &Bound<PyAny>) -> PyResult<Option<Duration>> {
    static ZERO: PyOnceLock<Py<PyDelta>> = PyOnceLock::new();
    let py = timeout.py();
    let zero = ZERO.get_or_try_init(py, || PyDelta::new(py, 0, 0, 0, false).map(Bound::unbind))?;
    timeout.gt(zero)?.then(|| timeout.extract()).transpose()
}

/// Whether PyTorch is going to wait for the call as soon as it has its work.
pub fn is_synchronous(options: &Options) -> PyResult<bool> {
    Ok(!options.getattr(intern!(options.py(), "asyncOp"))?.is_truthy()?)
}

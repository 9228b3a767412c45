//! What a call computes, in a form that Python can build.

use collectix::{ReduceOp, untyped};
use pyo3::prelude::*;

use crate::error::backend_error;

#[pyclass(frozen, from_py_object, module = "collectix._native")]
#[derive(Clone, Copy)]
pub struct Operator(pub ReduceOp);

#[pymethods]
impl Operator {
    /// By PyTorch's name for it. Only `PREMUL_SUM` uses the factor.
    #[new]
    #[pyo3(signature = (name, factor = 1.0))]
    fn new(name: &str, factor: f64) -> PyResult<Self> {
        Ok(Self(match name {
            "SUM" => ReduceOp::Sum,
            "AVG" => ReduceOp::Avg,
            "PRODUCT" => ReduceOp::Product,
            "MIN" => ReduceOp::Min,
            "MAX" => ReduceOp::Max,
            "BAND" => ReduceOp::BitAnd,
            "BOR" => ReduceOp::BitOr,
            "BXOR" => ReduceOp::BitXor,
            "PREMUL_SUM" => ReduceOp::PreMulSum(factor),
            _ => return Err(backend_error(format_args!("collectix has no operator ReduceOp.{name}"))),
        }))
    }
}

/// An [`untyped::Operation`] that owns its lengths.
#[pyclass(frozen, module = "collectix._native")]
pub enum Operation {
    AllReduce { op: Operator },
    AllReduceCoalesced { op: Operator },
    Reduce { op: Operator, root: usize },
    Broadcast { root: usize },
    AllGather { lengths: Option<Vec<usize>> },
    AllGatherCoalesced {},
    Gather { root: usize },
    Scatter { root: usize },
    ReduceScatter { op: Operator, lengths: Option<Vec<usize>> },
    ReduceScatterCoalesced { op: Operator },
    AllToAll { sent: Vec<usize>, received: Vec<usize> },
    Barrier {},
    Send { peer: usize, tag: u32 },
    Recv { peer: Option<usize>, tag: u32 },
}

impl Operation {
    pub fn borrowed(&self) -> untyped::Operation<'_> {
        use untyped::Operation::*;
        match *self {
            Self::AllReduce { op } => AllReduce { op: op.0 },
            Self::AllReduceCoalesced { op } => AllReduceCoalesced { op: op.0 },
            Self::Reduce { op, root } => Reduce { op: op.0, root },
            Self::Broadcast { root } => Broadcast { root },
            Self::AllGather { ref lengths } => AllGather { lengths: lengths.as_deref() },
            Self::AllGatherCoalesced {} => AllGatherCoalesced,
            Self::Gather { root } => Gather { root },
            Self::Scatter { root } => Scatter { root },
            Self::ReduceScatter { op, ref lengths } => {
                ReduceScatter { op: op.0, lengths: lengths.as_deref() }
            }
            Self::ReduceScatterCoalesced { op } => ReduceScatterCoalesced { op: op.0 },
            Self::AllToAll { ref sent, ref received } => AllToAll { sent, received },
            Self::Barrier {} => Barrier,
            Self::Send { peer, tag } => Send { to: peer, tag },
            Self::Recv { peer, tag } => Recv { from: peer, tag },
        }
    }
}

//! What a call computes, in a form that Python can build.

use collectix::untyped::{Descriptor, Outcome, Untyped};
use collectix::{ReduceOp, Work};
use pyo3::prelude::*;

use crate::error::backend_error;
use crate::memory::Bytes;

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

/// A call without its tensors.
#[pyclass(frozen, module = "collectix._native")]
pub struct Operation(Kind);

enum Kind {
    /// The lists of lengths are kept beside the descriptor, which can only borrow them.
    Collective {
        descriptor: Descriptor<'static>,
        lengths: Option<Vec<usize>>,
        received: Option<Vec<usize>>,
    },
    Send {
        to: usize,
        tag: u32,
    },
    Recv {
        from: Option<usize>,
        tag: u32,
    },
}

#[pymethods]
impl Operation {
    /// The collective of this name. `lengths` are those of uneven parts, or of what an all-to-all sends.
    #[new]
    #[pyo3(signature = (name, *, op = None, root = 0, lengths = None, received = None, coalesced = false))]
    fn new(
        name: &str,
        op: Option<Operator>,
        root: usize,
        lengths: Option<Vec<usize>>,
        received: Option<Vec<usize>>,
        coalesced: bool,
    ) -> PyResult<Self> {
        let collective =
            name.parse().map_err(|_| backend_error(format_args!("collectix has no collective {name}")))?;
        let descriptor = Descriptor::of(collective).root(root).op(op.map_or(ReduceOp::Sum, |op| op.0));
        let descriptor = if coalesced { descriptor.coalesced() } else { descriptor };
        Ok(Self(Kind::Collective { descriptor, lengths, received }))
    }

    #[staticmethod]
    fn send(peer: usize, tag: u32) -> Self {
        Self(Kind::Send { to: peer, tag })
    }

    #[staticmethod]
    fn recv(peer: Option<usize>, tag: u32) -> Self {
        Self(Kind::Recv { from: peer, tag })
    }
}

impl Operation {
    pub fn start(&self, calls: &Untyped, inputs: Vec<Bytes>, outputs: Vec<Bytes>) -> Work<Outcome> {
        match self.0 {
            Kind::Collective { descriptor, ref lengths, ref received } => {
                let descriptor = match (lengths, received) {
                    (Some(sent), Some(received)) => descriptor.pairwise(sent, received),
                    (Some(lengths), None) => descriptor.uneven(lengths),
                    (None, _) => descriptor,
                };
                calls.start(descriptor, inputs, outputs)
            }
            Kind::Send { to, tag } => calls.send(inputs, to, tag),
            Kind::Recv { from, tag } => calls.recv(outputs, from, tag),
        }
    }
}

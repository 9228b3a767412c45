//! The collectives of tensor parallelism, as candle operations that have gradients.
//!
//! The gradients are right if every rank computes the same loss and calls `backward` on it.

use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, WithDType, bail};
use collectix::{Element, Group, ReduceOp};

use super::split::Assignment;
use crate::Error;

/// Each takes a matrix with one row for each token.
pub(super) enum Exchange {
    /// Megatron-LM's `f`: passes the matrix on unchanged, and sums its gradient over the ranks.
    Replicate(Group),
    /// Megatron-LM's `g`: sums the matrix over the ranks, and passes its gradient back unchanged.
    Sum(Group),
    /// Joins the columns of all ranks, and passes back the gradient of this rank's columns.
    Gather(Group, Arc<Assignment>),
}

impl Exchange {
    /// A matrix on a GPU passes through host memory.
    pub(super) fn apply(self, matrix: &Tensor) -> Result<Tensor> {
        let (Self::Replicate(group) | Self::Sum(group) | Self::Gather(group, _)) = &self;
        let is_only_for_gradient = matches!(self, Self::Replicate(_));
        if group.size() == 1 || (is_only_for_gradient && !matrix.track_op()) {
            return Ok(matrix.clone());
        }
        matrix.contiguous()?.to_device(&Device::Cpu)?.apply_op1(self)?.to_device(matrix.device())
    }

    fn run<T: Element + WithDType>(&self, storage: &[T], layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (rows, columns) = layout.shape().dims2()?;
        let values = &storage[layout.start_offset()..][..rows * columns];
        let (output, columns) = match self {
            Self::Replicate(_) => (values.to_vec(), columns),
            Self::Sum(group) => {
                let mut sum = values.to_vec();
                group.blocking().all_reduce(&mut sum, ReduceOp::Sum).map_err(Error::from)?;
                (sum, columns)
            }
            Self::Gather(group, assignment) => {
                let lengths =
                    Vec::from_iter((0..group.size()).map(|rank| rows * assignment.features_of(rank)));
                let zeros = || vec![T::from_f64(0.0); rows * assignment.features()];
                let (mut shards, mut whole) = (zeros(), zeros());
                group.blocking().all_gather_uneven(values, &mut shards, &lengths).map_err(Error::from)?;
                assignment.join(&shards, &mut whole);
                (whole, assignment.features())
            }
        };
        Ok((T::to_cpu_storage_owned(output), (rows, columns).into()))
    }
}

impl CustomOp1 for Exchange {
    fn name(&self) -> &'static str {
        "collectix-exchange"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        match storage {
            CpuStorage::BF16(values) => self.run(values, layout),
            CpuStorage::F16(values) => self.run(values, layout),
            CpuStorage::F32(values) => self.run(values, layout),
            CpuStorage::F64(values) => self.run(values, layout),
            _ => bail!("a tensor-parallel layer exchanges only {DTYPES:?}"),
        }
    }

    fn bwd(&self, _input: &Tensor, _output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(match self {
            Self::Replicate(group) => Self::Sum(group.clone()).apply(gradient)?,
            Self::Sum(_) => gradient.clone(),
            Self::Gather(group, assignment) => assignment.cut(gradient, 1, group.rank())?,
        }))
    }
}

/// The types that an [`Exchange`] carries.
pub(super) const DTYPES: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

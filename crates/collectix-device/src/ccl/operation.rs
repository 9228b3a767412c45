//! Our collectives in the vendor's terms.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Plain;
use collectix_core::dtype::DType;
use collectix_core::reduce::ReduceOp;

use super::table::*;
use super::{Library, call};
use crate::runtime::DriverResult;

/// One rank's part in a collective that the library can run.
#[derive(Clone, Debug)]
pub struct CclOperation {
    collective: Collective,
    /// The elements of the buffer, or of one rank's part of it. Data that is not reduced is counted in bytes.
    count: usize,
    dtype: DataType,
    op: RedOp,
    root: usize,
    rank: usize,
    size: usize,
    input: usize,
    output: usize,
}

impl CclOperation {
    /// Returns `None` if the library lacks the call, or would give it another meaning. `input` and `output` are given
    /// a number of bytes, and return their device address if they are contiguous.
    pub fn new(
        Plain { collective, dtype, count, op, root }: Plain,
        (rank, size): (usize, usize),
        input: impl FnOnce(usize) -> Option<usize>,
        output: impl FnOnce(usize) -> Option<usize>,
    ) -> Option<Self> {
        let part = count * dtype.size();
        let (whole, at_root) = (part * size, if rank == root { part * size } else { 0 });
        let (read, written) = match collective {
            AllReduce | Reduce | Broadcast => (0, part),
            AllGather => (part, whole),
            ReduceScatter => (whole, part),
            AllToAll => (whole, whole),
            Gather => (part, at_root),
            Scatter => (at_root, part),
            Scan | ExclusiveScan | Barrier => return None,
        };
        let (count, (dtype, op)) = match op {
            Some(op) => (count, arithmetic(dtype, op)?),
            None => (part, (ncclUint8, ncclSum)),
        };
        let output = if written > 0 { output(written)? } else { 0 };
        let input = if read > 0 { input(read)? } else { output };
        Some(Self { collective, count, dtype, op, root, rank, size, input, output })
    }

    pub(super) fn queue(&self, library: &Library, comm: Comm, stream: *mut c_void) -> DriverResult {
        let Self { collective, count, dtype, op, .. } = *self;
        let ([input, output], root) =
            ([self.input, self.output].map(with_exposed_provenance_mut), self.root as c_int);
        match collective {
            AllReduce => call!(library, ncclAllReduce(input, output, count, dtype, op, comm, stream)),
            Reduce => call!(library, ncclReduce(input, output, count, dtype, op, root, comm, stream)),
            ReduceScatter => call!(library, ncclReduceScatter(input, output, count, dtype, op, comm, stream)),
            Broadcast => call!(library, ncclBroadcast(input, output, count, dtype, root, comm, stream)),
            AllGather => call!(library, ncclAllGather(input, output, count, dtype, comm, stream)),
            _ => {
                call!(library, ncclGroupStart())?;
                let queued =
                    (0..self.size).try_for_each(|peer| self.exchange_with(peer, library, comm, stream));
                // The thread must leave the group whatever has failed.
                queued.and(call!(library, ncclGroupEnd()))
            }
        }
    }

    fn exchange_with(&self, peer: usize, library: &Library, comm: Comm, stream: *mut c_void) -> DriverResult {
        let Self { count, dtype, root, rank, .. } = *self;
        let (sent, received) = match self.collective {
            Gather => ((peer == root).then_some(0), (rank == root).then_some(peer)),
            Scatter => ((rank == root).then_some(peer), (peer == root).then_some(0)),
            _ => (Some(peer), Some(peer)),
        };
        let (place, peer) = (|start, part| with_exposed_provenance_mut(start + part * count), peer as c_int);
        if let Some(source) = sent.map(|part| place(self.input, part)) {
            call!(library, ncclSend(source, count, dtype, peer, comm, stream))?;
        }
        if let Some(target) = received.map(|part| place(self.output, part)) {
            call!(library, ncclRecv(target, count, dtype, peer, comm, stream))?;
        }
        Ok(())
    }
}

/// The library's minimum and maximum lose a NaN, and its average of integers may overflow.
fn arithmetic(dtype: DType, op: ReduceOp) -> Option<(DataType, RedOp)> {
    let (code, is_float) = match dtype {
        DType::I8 => (ncclInt8, false),
        DType::U8 => (ncclUint8, false),
        DType::I32 => (ncclInt32, false),
        DType::U32 => (ncclUint32, false),
        DType::I64 => (ncclInt64, false),
        DType::U64 => (ncclUint64, false),
        DType::F16 => (ncclFloat16, true),
        DType::BF16 => (ncclBfloat16, true),
        DType::F32 => (ncclFloat32, true),
        DType::F64 => (ncclFloat64, true),
        _ => return None,
    };
    let op = match (op, is_float) {
        (ReduceOp::Sum, _) => ncclSum,
        (ReduceOp::Product, _) => ncclProd,
        (ReduceOp::Avg, true) => ncclAvg,
        (ReduceOp::Min, false) => ncclMin,
        (ReduceOp::Max, false) => ncclMax,
        _ => return None,
    };
    Some((code, op))
}

//! Our collectives in the vendor's terms.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::dtype::DType;
use collectix_core::plain::Plain;
use collectix_core::reduce::ReduceOp;

use super::table::*;
use super::{Library, call};
use crate::runtime::DriverResult;

/// One rank's part in something that the library can run, on one contiguous input and one contiguous output.
#[derive(Clone, Debug)]
pub struct CclOperation(Form);

#[derive(Clone, Debug)]
enum Form {
    /// One of the library's own collectives. `count` is of the buffer, or of one rank's part of it. Data that is not
    /// reduced is counted in bytes.
    Collective { collective: Collective, count: usize, dtype: DataType, op: RedOp, root: c_int },
    /// Sends and receives that run together.
    Exchange { sends: Vec<Message>, receives: Vec<Message> },
}

/// A peer, and the bytes of the input that go to it, or of the output that come from it.
type Message = (usize, Range<usize>);

impl CclOperation {
    /// Returns `None` if the library lacks the call, or would give it another meaning. All ranks get the same answer.
    pub fn new(call: &Plain) -> Option<Self> {
        let &Plain { collective, root, rank, size, .. } = call;
        let all = |first: usize| Vec::from_iter((0..size).map(|peer| (peer, call.part(first, peer))));
        let own = |peers: Range<usize>| Vec::from_iter(peers.map(|peer| (peer, 0..call.part(0, rank).len())));
        let at_root = || if rank == root { all(0) } else { Vec::new() };
        let (sends, receives) = match (collective, call.even_count()) {
            (AllReduce | Reduce | ReduceScatter | Broadcast | AllGather, Some(count)) => {
                let (count, (dtype, op)) = match call.op {
                    Some(op) => (count, arithmetic(call.dtype, op)?),
                    None => (count * call.dtype.size(), (ncclUint8, ncclSum)),
                };
                return Some(Self(Form::Collective { collective, count, dtype, op, root: root as c_int }));
            }
            (AllGather, None) => (own(0..size), all(0)),
            (Gather, _) => (own(root..root + 1), at_root()),
            (Scatter, _) => (at_root(), own(root..root + 1)),
            (AllToAll, _) => (all(0), all(call.first_received())),
            _ => return None,
        };
        Some(Self(Form::Exchange { sends, receives }))
    }

    /// A send of the input's first bytes.
    pub fn send(peer: usize, bytes: usize) -> Self {
        Self(Form::Exchange { sends: vec![(peer, 0..bytes)], receives: Vec::new() })
    }

    /// A receive into the output's first bytes.
    pub fn receive(peer: usize, bytes: usize) -> Self {
        Self(Form::Exchange { sends: Vec::new(), receives: vec![(peer, 0..bytes)] })
    }

    pub(super) fn queue(
        &self,
        library: &Library,
        comm: Comm,
        addresses: [usize; 2],
        stream: *mut c_void,
    ) -> DriverResult {
        let [input, output] = addresses.map(with_exposed_provenance_mut::<c_void>);
        match self.0 {
            Form::Collective { collective, count, dtype, op, root } => match collective {
                AllReduce => call!(library, ncclAllReduce(output, output, count, dtype, op, comm, stream)),
                Reduce => call!(library, ncclReduce(output, output, count, dtype, op, root, comm, stream)),
                Broadcast => call!(library, ncclBroadcast(output, output, count, dtype, root, comm, stream)),
                AllGather => call!(library, ncclAllGather(input, output, count, dtype, comm, stream)),
                _ => call!(library, ncclReduceScatter(input, output, count, dtype, op, comm, stream)),
            },
            Form::Exchange { ref sends, ref receives } => {
                call!(library, ncclGroupStart())?;
                let sent = non_empty(sends, input).try_for_each(|(peer, source, len)| {
                    call!(library, ncclSend(source, len, ncclUint8, peer, comm, stream))
                });
                let queued = sent.and_then(|()| {
                    non_empty(receives, output).try_for_each(|(peer, target, len)| {
                        call!(library, ncclRecv(target, len, ncclUint8, peer, comm, stream))
                    })
                });
                // The thread must leave the group whatever has failed.
                queued.and(call!(library, ncclGroupEnd()))
            }
        }
    }
}

/// The peer, the address and the length of each message that has any bytes.
fn non_empty(messages: &[Message], start: *mut c_void) -> impl Iterator<Item = (c_int, *mut c_void, usize)> {
    let messages = messages.iter().filter(|(_, bytes)| !bytes.is_empty());
    messages.map(move |(peer, bytes)| (*peer as c_int, start.wrapping_byte_add(bytes.start), bytes.len()))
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

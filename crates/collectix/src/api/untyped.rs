//! Calls whose element type is known only at run time, for bindings to other languages.
//!
//! **Internal:** this may change in any release.
//!
//! An input or an output is a list of byte buffers, taken end to end with no copy. Each call matches the
//! typed one of the same name on another rank.

use collectix_core::algorithm::Collective::*;
pub use collectix_core::call::SourceLine;
use collectix_core::call::{Call, Origin};
use collectix_core::layout::Layout;
use collectix_core::signature::{Method, Signature};

use super::Group;
use super::coalesced::Lengths;
use super::memory::{Joined, Pair};
use super::shape::{Draft, Shape};
use crate::buffer::len;
use crate::error::{Error, Result};
use crate::{Buffer, BufferMut, DType, ReduceOp, Sparse, Work};
use collectix_core::engine::Request;

/// A call without its memory. Those that work in place have only an output. Lengths count elements.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is the call of its name, and each field an argument of it")]
pub enum Operation<'a> {
    AllReduce { op: ReduceOp },
    AllReduceCoalesced { op: ReduceOp },
    Reduce { op: ReduceOp, root: usize },
    Broadcast { root: usize },
    AllGather { lengths: Option<&'a [usize]> },
    AllGatherCoalesced,
    Gather { root: usize },
    Scatter { root: usize },
    ReduceScatter { op: ReduceOp, lengths: Option<&'a [usize]> },
    ReduceScatterCoalesced { op: ReduceOp },
    AllToAll { sent: &'a [usize], received: &'a [usize] },
    Barrier,
    Send { to: usize, tag: u32 },
    Recv { from: Option<usize>, tag: u32 },
}

/// What a call yields beyond what it has written to its output.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Nothing.
    Done,
    /// The rank whose message was received.
    Sender(usize),
    /// The result of a sparse reduction.
    Rows(Sparse<u8>),
}

/// A table of which a rank has a few rows, as in [`Group::all_reduce_sparse`].
#[derive(Clone, Copy, Debug)]
pub struct Table<'a> {
    /// Its dimensions, which the ranks compare.
    pub shape: &'a [u64],
    /// The elements in a row.
    pub width: usize,
    /// Which rows this rank has.
    pub indices: &'a [u64],
    /// Those rows.
    pub values: &'a [u8],
}

/// A group's calls on elements of one type.
#[derive(Debug)]
pub struct Untyped {
    group: Group,
    dtype: DType,
}

impl Untyped {
    /// Errors and flight records give `line` as the source of the calls.
    pub fn new(group: Group, dtype: DType, line: &'static SourceLine) -> Self {
        Self { group: Group { origin: Some(Origin::Foreign(line)), ..group }, dtype }
    }

    /// Starts a call. The buffers are dropped when its result is taken or given up.
    pub fn start<B>(&self, operation: Operation, input: Vec<B>, output: Vec<B>) -> Work<Outcome>
    where
        B: BufferMut<Element = u8> + 'static,
    {
        let request = self.request(operation, &input, &output);
        let (input_parts, output_parts) = match operation {
            Operation::AllGatherCoalesced => (1, self.group.size()),
            Operation::ReduceScatterCoalesced { .. } => (self.group.size(), 1),
            _ => (1, 1),
        };
        let memory = Pair(Joined::new(input, input_parts), Joined::new(output, output_parts));
        let receiver = matches!(operation, Operation::Recv { .. }).then(|| self.group.clone());
        self.group.start(request, memory, move |_, result| match receiver {
            Some(group) => group.sender(result?).map(Outcome::Sender),
            None => result.map(|_| Outcome::Done),
        })
    }

    /// Starts a sparse reduction, of a copy of the rows.
    pub fn all_reduce_sparse(&self, table: Table, op: ReduceOp) -> Work<Outcome> {
        let Table { shape, width, indices, values } = table;
        match self.check_whole(values.len()) {
            Ok(()) => self.group.pool_rows(self.dtype, indices, values, shape, width, op, Outcome::Rows),
            Err(error) => Work::ready(Err(error)),
        }
    }

    fn request<B: Buffer>(&self, operation: Operation, inputs: &[B], outputs: &[B]) -> Result<Request> {
        inputs.iter().chain(outputs).try_for_each(|buffer| self.check_whole(len(buffer)))?;
        let (inputs, outputs) = (self.lengths(inputs), self.lengths(outputs));
        let (input, output) = (inputs.clone().sum(), outputs.clone().sum());
        let (group, dtype) = (&self.group, self.dtype);
        let in_place = |draft: Draft| draft.call(dtype, Layout::Flat(output));
        let fit = |shape: Result<Shape>| shape?.fit_lengths(input, output);
        let call: Result<Call> = match operation {
            Operation::AllReduce { op } => in_place(group.draft(AllReduce).op(op)),
            Operation::AllReduceCoalesced { op } => {
                let draft = group.draft(AllReduce).named(Method::AllReduceCoalesced).op(op);
                draft.over(dtype, outputs, Layout::Flat)
            }
            Operation::Reduce { op, root } => in_place(group.draft(Reduce).op(op).root(root)),
            Operation::Broadcast { root } => in_place(group.draft(Broadcast).root(root)),
            Operation::AllGather { lengths: None } => fit(group.draft(AllGather).parts_of(dtype, input)),
            Operation::AllGather { lengths: Some(lengths) } => {
                fit(group.draft(AllGather).named(Method::AllGatherUneven).parts(dtype, lengths))
            }
            Operation::AllGatherCoalesced => group
                .draft(AllGather)
                .named(Method::AllGatherCoalesced)
                .between_lengths(dtype, inputs, outputs),
            Operation::Gather { root } => fit(group.draft(Gather).root(root).parts_of(dtype, input)),
            Operation::Scatter { root } => fit(group.draft(Scatter).root(root).parts_of(dtype, output)),
            Operation::ReduceScatter { op, lengths: None } => {
                fit(group.draft(ReduceScatter).op(op).split_of(dtype, input))
            }
            Operation::ReduceScatter { op, lengths: Some(lengths) } => fit(group
                .draft(ReduceScatter)
                .named(Method::ReduceScatterUneven)
                .op(op)
                .parts(dtype, lengths)),
            Operation::ReduceScatterCoalesced { op } => {
                let draft = group.draft(ReduceScatter).named(Method::ReduceScatterCoalesced).op(op);
                draft.between_lengths(dtype, outputs, inputs)
            }
            Operation::AllToAll { sent, received } => {
                fit(group.draft(AllToAll).named(Method::AllToAllUneven).exchange(dtype, sent, received))
            }
            Operation::Barrier => group.draft(Barrier).call(DType::U8, Layout::Flat(0)),
            Operation::Send { to, tag } => {
                return group.address(Signature::new(Method::Send, dtype, input), Some(to), tag);
            }
            Operation::Recv { from, tag } => {
                return group.address(Signature::new(Method::Recv, dtype, output), from, tag);
            }
        };
        call.map(Request::from)
    }

    fn lengths<B: Buffer>(&self, buffers: &[B]) -> impl Lengths {
        let size = self.dtype.size();
        buffers.iter().map(move |buffer| len(buffer) / size)
    }

    fn check_whole(&self, bytes: usize) -> Result<()> {
        match bytes.is_multiple_of(self.dtype.size()) {
            true => Ok(()),
            false => Err(Error::invalid(
                "a buffer",
                format!("{bytes} bytes are no whole number of {}", self.dtype),
            )),
        }
    }
}

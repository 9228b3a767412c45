//! Calls that are chosen at run time, for bindings to other languages and for the `collectix` command.
//!
//! **Internal:** this may change in any release.
//!
//! Each call matches the typed method of the same name on another rank.

use std::fmt::Display;

pub use collectix_core::algorithm::Collective;
pub use collectix_core::call::SourceLine;
use collectix_core::call::{Options, Origin};
use collectix_core::dtype::NoMemory;
use collectix_core::engine::Request;
use collectix_core::leniency::Leniency;
pub use collectix_core::leniency::Patience;
use collectix_core::signature::{Method, Signature};

use super::Group;
pub use super::descriptor::Descriptor;
use super::descriptor::Lengths;
use super::memory::Pair;
use super::sparse::SparseFormat;
use crate::buffer::len;
use crate::error::{Error, Result};
pub use crate::gpu::DeviceEnd;
pub use crate::telemetry::RecordedCall;
use crate::{Buffer, BufferMut, DType, ReduceOp, Sparse, Work};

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

/// A group's calls on elements of one type. An input or an output is a list of byte buffers, taken end to end with
/// no copy. The buffers are dropped when the call's result is taken or given up.
#[derive(Debug)]
pub struct Untyped {
    group: Group,
    dtype: DType,
}

impl Group {
    /// Runs a long computation on the worker. A simulated rank runs it at once, so that its run stays repeatable.
    #[doc(hidden)]
    pub fn run_on_worker<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Work<T> {
        super::composite::on_worker(&self.member.rank, || Ok(job()))
    }
}

impl Untyped {
    /// Errors and flight records give `line` as the source of the calls.
    pub fn new(group: Group, dtype: DType, line: &'static SourceLine) -> Self {
        let options = Options { may_alias: true, ..group.options };
        Self { group: Group { origin: Some(Origin::Foreign(line)), options, ..group }, dtype }
    }

    /// Starts a collective. One that works in place has only outputs.
    pub fn start<B: BufferMut<Element = u8> + 'static>(
        &self,
        descriptor: Descriptor,
        inputs: Vec<B>,
        outputs: Vec<B>,
    ) -> Work<Outcome> {
        let call = self.lengths(&inputs).and_then(|inputs| {
            descriptor.check_lists(&self.group, self.dtype, inputs, self.lengths(&outputs)?)
        });
        let buffers = Pair::joined(inputs, outputs, descriptor.parts_per_buffer(&self.group));
        self.group.start(self.group.admit(call), buffers, |_, result| result.map(|_| Outcome::Done))
    }

    /// Notes a collective that the binding itself has refused, so that the next call is not taken for it.
    pub fn refuse(&self, why: &str) {
        self.group.note_refusal(&why);
    }

    /// As [`refuse`](Self::refuse), for a send or a receive.
    pub fn refuse_transfer(&self, is_send: bool, rank: Option<usize>, tag: u32, why: &dyn Display) {
        let refusal = Err::<(), _>(Error::invalid(if is_send { Method::Send } else { Method::Recv }, why));
        _ = self.group.admit_transfers(refusal, || vec![self.group.envelope(is_send, rank, tag)]);
    }

    /// Fails the group, because the binding has no memory for a collective's copy of this many bytes.
    pub fn fail_for_memory(&self, bytes: usize) -> Error {
        self.group.on_no_memory()(NoMemory(bytes))
    }

    /// Starts a send, whose timeout runs once `patience` has ended.
    pub fn send<B: BufferMut<Element = u8> + 'static>(
        &self,
        buffers: Vec<B>,
        to: usize,
        tag: u32,
        patience: Patience,
    ) -> Work<Outcome> {
        let request = self.message(Method::Send, &buffers, Some(to), tag, patience);
        self.group.start(request, Pair::joined(buffers, Vec::<B>::new(), [1, 1]), |_, result| {
            result.map(|_| Outcome::Done)
        })
    }

    /// Starts a receive, from any rank if `from` is `None`. Its timeout runs once `patience` has ended.
    ///
    /// A shorter message fills only the front of the buffers, and either end may be `u8` where the other is not.
    pub fn recv<B: BufferMut<Element = u8> + 'static>(
        &self,
        buffers: Vec<B>,
        from: Option<usize>,
        tag: u32,
        patience: Patience,
    ) -> Work<Outcome> {
        let (request, group) =
            (self.message(Method::Recv, &buffers, from, tag, patience), self.group.clone());
        self.group.start(request, Pair::joined(Vec::<B>::new(), buffers, [1, 1]), move |_, result| {
            group.sender(result?).map(Outcome::Sender)
        })
    }

    /// Starts a sparse reduction, of a copy of the rows.
    pub fn all_reduce_sparse(
        &self,
        Table { shape, width, indices, values }: Table,
        op: ReduceOp,
    ) -> Work<Outcome> {
        let format = SparseFormat { dtype: self.dtype, shape, width, op };
        match self.group.admit(self.check_whole(values.len())) {
            Ok(()) => self.group.reduce_borrowed_rows(format, indices, values, Outcome::Rows),
            Err(error) => Work::ready(Err(error)),
        }
    }

    fn message<B: Buffer>(
        &self,
        method: Method,
        buffers: &[B],
        rank: Option<usize>,
        tag: u32,
        patience: Patience,
    ) -> Result<Request> {
        let lengths = self
            .lengths(buffers)
            .inspect_err(|error| self.refuse_transfer(method == Method::Send, rank, tag, error))?;
        let signature = Signature::new(method, self.dtype, lengths.sum());
        let mut request = self.group.address(signature, rank, tag)?;
        if let Request::Message { leniency, .. } = &mut request {
            *leniency = Leniency { patience: Some(patience), takes_what_fits: true, inbox: None };
        }
        Ok(request)
    }

    fn lengths<B: Buffer>(&self, buffers: &[B]) -> Result<impl Lengths> {
        buffers.iter().try_for_each(|buffer| self.check_whole(len(buffer)))?;
        Ok(buffers.iter().map(|buffer| len(buffer) / self.dtype.size()))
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

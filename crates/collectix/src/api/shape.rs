//! Checks a call's arguments and describes it to the engine, for its async and blocking forms alike.

use std::fmt::Display;

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Call;
use collectix_core::layout::{Layout, Parts};
use collectix_core::signature::Method;

use super::Group;
use crate::buffer::len;
use crate::error::{Error, Result};
use crate::{Buffer, DType, Element, ReduceOp};

/// A collective whose lengths are yet to be given.
pub(super) struct Draft<'a> {
    group: &'a Group,
    collective: Collective,
    method: Method,
    op: Option<ReduceOp>,
    root: Option<usize>,
}

/// A call with separate input and output, and how long they must be on this rank if they are used.
pub(super) struct Shape {
    method: Method,
    call: Call,
    input: Option<usize>,
    output: Option<usize>,
}

impl Group {
    #[inline]
    pub(super) fn draft(&self, collective: Collective) -> Draft<'_> {
        Draft { group: self, collective, method: Method::of(collective), op: None, root: None }
    }

    /// Refuses a rank that the group does not have.
    #[inline]
    pub(super) fn check_rank(&self, call: impl Display, role: &str, rank: usize) -> Result<usize> {
        match self.size() {
            size if rank < size => Ok(rank),
            size => {
                Err(Error::invalid(call, format!("{role} is rank {rank}, but the last rank is {}", size - 1)))
            }
        }
    }
}

impl Draft<'_> {
    #[inline]
    pub fn named(self, method: Method) -> Self {
        Self { method, ..self }
    }

    #[inline]
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op: Some(op), ..self }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    /// In place on this buffer.
    #[inline(always)]
    pub fn on<B: Buffer>(self, buffer: &B) -> Result<Call> {
        self.call(B::Element::DTYPE, Layout::Flat(len(buffer)))
    }

    /// Every rank's part has `len` elements.
    #[inline(always)]
    pub fn parts_of(self, dtype: DType, len: usize) -> Result<Shape> {
        let total =
            len.checked_mul(self.group.size()).ok_or_else(|| self.refuse("the parts are too long"))?;
        Ok(self.shape(self.call(dtype, Layout::Even(len))?, len, total))
    }

    /// The ranks' equal parts have `total` elements in all.
    #[inline(always)]
    pub fn split_of(self, dtype: DType, total: usize) -> Result<Shape> {
        let part = self.divide(total)?;
        Ok(self.shape(self.call(dtype, Layout::Even(part))?.counting(total), part, total))
    }

    /// The ranks' parts have these lengths.
    pub fn parts(self, dtype: DType, lengths: &[usize]) -> Result<Shape> {
        let parts = self.lay_out(&[lengths])?;
        let (own, total) = (lengths[self.group.rank()], parts.total());
        Ok(self.shape(self.call(dtype, Layout::Uneven(parts))?, own, total))
    }

    /// An all-to-all of parts with these lengths.
    pub fn exchange(self, dtype: DType, sent: &[usize], received: &[usize]) -> Result<Shape> {
        let call = self.call(dtype, Layout::Uneven(self.lay_out(&[sent, received])?))?;
        let (to_self, from_self) = (sent[self.group.rank()], received[self.group.rank()]);
        if to_self != from_self {
            return Err(self
                .refuse(format!("this rank would send itself {to_self} elements but receive {from_self}")));
        }
        Ok(Shape {
            method: self.method,
            call,
            input: Some(sent.iter().sum()),
            output: Some(received.iter().sum()),
        })
    }

    /// The length of one rank's part of `total` elements.
    #[inline]
    pub fn divide(&self, total: usize) -> Result<usize> {
        match self.group.size() {
            size if total.is_multiple_of(size) => Ok(total / size),
            size => Err(self.refuse(format!("{total} elements do not divide among {size} ranks"))),
        }
    }

    #[inline(always)]
    pub fn call(&self, dtype: DType, layout: Layout) -> Result<Call> {
        let mut call = Call::new(self.collective, dtype, layout).named(self.method);
        if let Some(root) = self.root {
            call = call.rooted(self.group.check_rank(self.method, "the root", root)?);
        }
        Ok(match self.op {
            Some(op) => call.reducing(op),
            None => call,
        })
    }

    pub fn refuse(&self, why: impl Display) -> Error {
        Error::invalid(self.method, why)
    }

    fn lay_out(&self, lists: &[&[usize]]) -> Result<Parts> {
        if let Some(list) = lists.iter().find(|list| list.len() != self.group.size()) {
            return Err(self.refuse(format!(
                "there are {} lengths for {} ranks",
                list.len(),
                self.group.size()
            )));
        }
        Parts::new(lists.concat()).ok_or_else(|| self.refuse("the parts are too long"))
    }

    #[inline(always)]
    fn shape(&self, call: Call, own: usize, total: usize) -> Shape {
        let whole = self.root.is_none_or(|root| root == self.group.rank()).then_some(total);
        let (input, output) = match self.collective {
            AllGather | Gather => (Some(own), whole),
            Scatter | ReduceScatter => (whole, Some(own)),
            _ => (whole, whole),
        };
        Shape { method: self.method, call, input, output }
    }
}

impl Shape {
    /// The call, if the buffers are as long as it needs.
    #[inline(always)]
    pub fn fit(self, input: &impl Buffer, output: &impl Buffer) -> Result<Call> {
        self.fit_lengths(len(input), len(output))
    }

    #[inline(always)]
    pub fn fit_lengths(self, input: usize, output: usize) -> Result<Call> {
        self.check("input", self.input, input)?;
        self.check("output", self.output, output)?;
        Ok(self.call)
    }

    /// The call and an output for it.
    pub fn allocate<T: Element>(self, input: &impl Buffer<Element = T>) -> Result<(Call, Vec<T>)> {
        self.check("input", self.input, len(input))?;
        let len = self.output.unwrap_or(0);
        // Asking first makes an absurd length an error, and leaves the zeroing to the allocator.
        match Vec::<T>::new().try_reserve_exact(len) {
            Ok(()) => Ok((self.call, vec![T::default(); len])),
            Err(_) => Err(Error::invalid(
                self.method,
                format!("there is no memory for an output of {len} elements"),
            )),
        }
    }

    #[inline]
    fn check(&self, role: &str, needed: Option<usize>, len: usize) -> Result<()> {
        match needed.filter(|&needed| needed != len) {
            None => Ok(()),
            Some(needed) => Err(Error::invalid(
                self.method,
                format!("the {role} has {len} elements, but must have {needed}"),
            )),
        }
    }
}

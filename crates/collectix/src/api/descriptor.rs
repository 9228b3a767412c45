//! The one description of a collective call. The async, blocking and untyped methods, the PyTorch backend and the
//! command all build a [`Descriptor`], and it alone checks the arguments and turns them into the engine's [`Call`].

use std::fmt::Display;

use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Call;
use collectix_core::layout::{Layout, Parts};
use collectix_core::signature::Method;

use super::Group;
use crate::error::{Error, Result};
use crate::{DType, ReduceOp};

/// A collective call without its buffers. All lengths count elements.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor<'a> {
    collective: Collective,
    /// The name that errors give the call.
    method: Method,
    /// These two apply only to a collective that reduces, or that has a root.
    op: ReduceOp,
    root: usize,
    division: Division<'a>,
}

/// How the whole buffer is divided into the ranks' parts.
#[derive(Clone, Copy, Debug)]
enum Division<'a> {
    Equal,
    Uneven(&'a [usize]),
    /// Each pair of ranks has its own length.
    Pairwise {
        sent: &'a [usize],
        received: &'a [usize],
    },
    /// There are several buffers, and each is divided equally.
    Coalesced,
}

/// What one side of a collective, its input or its output, holds on a rank.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    /// The rank's own part.
    Part,
    /// All ranks' parts.
    Whole,
    /// The same, but only at the root. The other ranks' buffer is ignored.
    WholeAtRoot,
}

/// The input and the output of a collective, or `None` if it works in place on its output.
#[inline(always)]
fn sides(collective: Collective) -> Option<[Side; 2]> {
    match collective {
        AllGather => Some([Side::Part, Side::Whole]),
        Gather => Some([Side::Part, Side::WholeAtRoot]),
        Scatter => Some([Side::WholeAtRoot, Side::Part]),
        ReduceScatter => Some([Side::Whole, Side::Part]),
        AllToAll => Some([Side::Whole, Side::Whole]),
        AllReduce | Reduce | Broadcast | Scan | ExclusiveScan | Barrier => None,
    }
}

/// The number of elements in each of some buffers.
pub(super) trait Lengths: ExactSizeIterator<Item = usize> + Clone {}

impl<I: ExactSizeIterator<Item = usize> + Clone> Lengths for I {}

impl<'a> Descriptor<'a> {
    /// The plain form of a collective. If it reduces, it sums, and if it has a root, that is rank 0.
    #[inline(always)]
    pub fn of(collective: Collective) -> Self {
        Self {
            collective,
            method: Method::of(collective),
            op: ReduceOp::Sum,
            root: 0,
            division: Division::Equal,
        }
    }

    /// Reduces with `op`.
    #[inline(always)]
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    /// Has this rank for its root.
    #[inline(always)]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The ranks' parts have these lengths.
    pub fn uneven(self, lengths: &'a [usize]) -> Self {
        Self { division: Division::Uneven(lengths), ..self.named(self.method.uneven()) }
    }

    /// An all-to-all that sends `sent[r]` elements to rank `r`, and receives `received[r]` from it.
    pub fn pairwise(self, sent: &'a [usize], received: &'a [usize]) -> Self {
        Self { division: Division::Pairwise { sent, received }, ..self.named(self.method.uneven()) }
    }

    /// Does what one call for each buffer would, as a single call.
    pub fn coalesced(self) -> Self {
        Self { division: Division::Coalesced, ..self.named(self.method.coalesced()) }
    }

    /// The lengths of the input and the output for a whole of about `count` elements. A call in place has no input.
    pub fn lengths_for(&self, count: usize, ranks: usize) -> [usize; 2] {
        let len = |side| count / ranks * if side == Side::Part { 1 } else { ranks };
        sides(self.collective).map_or([0, count], |sides| sides.map(len))
    }

    /// Is the engine's side of this method, which errors then name.
    #[inline(always)]
    pub(super) fn named(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// The call, if an input and an output of these lengths suit it.
    #[inline(always)]
    pub(super) fn check(&self, group: &Group, dtype: DType, input: usize, output: usize) -> Result<Call> {
        let (call, needed) = self.check_input(group, dtype, input, output)?;
        self.check_len("output", needed, output).map(|()| call)
    }

    /// The call, and the length that its output must have if it is used. `output` counts only where the input does
    /// not say how long a part is.
    #[inline(always)]
    pub(super) fn check_input(
        &self,
        group: &Group,
        dtype: DType,
        input: usize,
        output: usize,
    ) -> Result<(Call, Option<usize>)> {
        let Some(sides) = sides(self.collective) else {
            return Ok((self.call(group, dtype, Layout::Flat(output))?, None));
        };
        let (call, part, whole) = match (self.division, sides[0]) {
            (Division::Pairwise { sent, received }, _) => {
                return self.check_pairwise(group, dtype, input, [sent, received]);
            }
            (Division::Uneven(lengths), _) => {
                let parts = self.lay_out(group, &[lengths])?;
                let whole = parts.total();
                (self.call(group, dtype, Layout::Uneven(parts))?, lengths[group.rank()], whole)
            }
            (_, Side::Whole) => {
                let part = self.divide(group, input)?;
                (self.call(group, dtype, Layout::Even(part))?.counting(input), part, input)
            }
            (_, side) => {
                let part = if side == Side::Part { input } else { output };
                let whole =
                    part.checked_mul(group.size()).ok_or_else(|| self.refuse("the parts are too long"))?;
                (self.call(group, dtype, Layout::Even(part))?, part, whole)
            }
        };
        let needed = |side| match side {
            Side::Part => Some(part),
            Side::Whole => Some(whole),
            Side::WholeAtRoot => (self.root == group.rank()).then_some(whole),
        };
        self.check_len("input", needed(sides[0]), input)?;
        Ok((call, needed(sides[1])))
    }

    /// As [`check`](Self::check), for an input and an output that are lists of buffers.
    pub(super) fn check_lists(
        &self,
        group: &Group,
        dtype: DType,
        inputs: impl Lengths,
        outputs: impl Lengths,
    ) -> Result<Call> {
        match (self.division, sides(self.collective)) {
            (Division::Coalesced, None) => self.call_on_each(group, dtype, outputs, Layout::Flat),
            (Division::Coalesced, Some([Side::Part, _])) => self.check_pairs(group, dtype, inputs, outputs),
            (Division::Coalesced, _) => self.check_pairs(group, dtype, outputs, inputs),
            _ => self.check(group, dtype, inputs.sum(), outputs.sum()),
        }
    }

    /// Into how many parts each buffer in the lists of inputs and of outputs is cut.
    pub(super) fn parts_per_buffer(&self, group: &Group) -> [usize; 2] {
        let sides = sides(self.collective).filter(|_| matches!(self.division, Division::Coalesced));
        sides.map_or([1, 1], |sides| sides.map(|side| if side == Side::Part { 1 } else { group.size() }))
    }

    /// The call with this layout, whatever the buffers.
    #[inline(always)]
    pub(super) fn call(&self, group: &Group, dtype: DType, layout: Layout) -> Result<Call> {
        let mut call = Call::new(self.collective, dtype, layout).named(self.method);
        if self.collective.is_rooted() {
            call = call.rooted(group.check_rank(self.method, "the root", self.root)?);
        }
        if self.collective.reduces() {
            call = call.reducing(self.op);
        }
        Ok(match (group.options.codec, self.collective) {
            (Some(codec), AllReduce | ReduceScatter) if self.method != Method::SymmetricAllReduce => {
                call.compressed(codec)
            }
            _ => call,
        })
    }

    /// The length of one rank's part of `whole` elements.
    #[inline]
    pub(super) fn divide(&self, group: &Group, whole: usize) -> Result<usize> {
        match group.size() {
            size if whole.is_multiple_of(size) => Ok(whole / size),
            size => Err(self.refuse(format!("{whole} elements do not divide among {size} ranks"))),
        }
    }

    #[inline]
    pub(super) fn refuse(&self, why: impl Display) -> Error {
        Error::invalid(self.method, why)
    }

    #[inline]
    fn check_len(&self, side: &str, needed: Option<usize>, len: usize) -> Result<()> {
        match needed.filter(|&needed| needed != len) {
            None => Ok(()),
            Some(needed) => {
                Err(self.refuse(format!("the {side} has {len} elements, but must have {needed}")))
            }
        }
    }

    fn check_pairwise(
        &self,
        group: &Group,
        dtype: DType,
        input: usize,
        lists @ [sent, received]: [&[usize]; 2],
    ) -> Result<(Call, Option<usize>)> {
        let call = self.call(group, dtype, Layout::Uneven(self.lay_out(group, &lists)?))?;
        let (to_self, from_self) = (sent[group.rank()], received[group.rank()]);
        if to_self != from_self {
            return Err(self
                .refuse(format!("this rank would send itself {to_self} elements but receive {from_self}")));
        }
        self.check_len("input", Some(sent.iter().sum()), input)?;
        Ok((call, Some(received.iter().sum())))
    }

    /// A coalesced call between each part and the whole of the same index.
    fn check_pairs(
        &self,
        group: &Group,
        dtype: DType,
        parts: impl Lengths,
        wholes: impl Lengths,
    ) -> Result<Call> {
        if parts.len() != wholes.len() {
            return Err(self.refuse(format!("there are {} parts for {} wholes", parts.len(), wholes.len())));
        }
        for (index, (part, whole)) in parts.clone().zip(wholes).enumerate() {
            let needed = self.divide(group, whole)?;
            if part != needed {
                return Err(self
                    .refuse(format!("part {index} has {part} elements, but its whole calls for {needed}")));
            }
        }
        self.call_on_each(group, dtype, parts, Layout::Even)
    }

    fn call_on_each(
        &self,
        group: &Group,
        dtype: DType,
        lengths: impl Lengths,
        layout: fn(usize) -> Layout,
    ) -> Result<Call> {
        Ok(self.call(group, dtype, layout(lengths.clone().sum()))?.agreeing_on(lengths.map(|len| len as u64)))
    }

    fn lay_out(&self, group: &Group, lists: &[&[usize]]) -> Result<Parts> {
        if let Some(list) = lists.iter().find(|list| list.len() != group.size()) {
            return Err(self.refuse(format!("there are {} lengths for {} ranks", list.len(), group.size())));
        }
        Parts::new(lists.concat()).ok_or_else(|| self.refuse("the parts are too long"))
    }
}

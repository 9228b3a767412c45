//! The calls on borrowed memory.

use collectix_core::algorithm::Collective::*;
use collectix_core::call::Call;
use collectix_core::signature::Method;

use super::memory::{Joined, NOTHING, Pair};
use super::shape::Shape;
use super::{Group, Transfer};
use crate::error::Result;
use crate::{Element, ReduceOp};

/// A group's calls on borrowed slices, from [`Group::blocking`]. Each returns when it has ended.
///
/// They take their place in the group's order like any other call, and match the same call made in its
/// async form on another rank. Calls that borrow nothing, such as those on values, block by
/// [`Work::wait`](crate::Work::wait).
///
/// ```
/// use collectix::ReduceOp;
///
/// std::thread::scope(|scope| {
///     for group in collectix::local(3).unwrap() {
///         scope.spawn(move || {
///             let mut counts = [1_u32, 10, 100];
///             group.blocking().all_reduce(&mut counts[1..], ReduceOp::Sum).unwrap();
///             assert_eq!(counts, [1, 30, 300]);
///         });
///     }
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Blocking<'a>(&'a Group);

impl<'a> Blocking<'a> {
    #[inline]
    pub(super) fn new(group: &'a Group) -> Self {
        Self(group)
    }

    /// See [`Group::all_reduce`].
    #[track_caller]
    pub fn all_reduce<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.in_place(self.0.draft(AllReduce).op(op).on(&buffer)?, buffer)
    }

    /// See [`Group::reduce`].
    #[track_caller]
    pub fn reduce<T: Element>(self, buffer: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        self.in_place(self.0.draft(Reduce).op(op).root(root).on(&buffer)?, buffer)
    }

    /// See [`Group::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Element>(self, buffer: &mut [T], root: usize) -> Result<()> {
        self.in_place(self.0.draft(Broadcast).root(root).on(&buffer)?, buffer)
    }

    /// See [`Group::scan`].
    #[track_caller]
    pub fn scan<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.in_place(self.0.draft(Scan).op(op).on(&buffer)?, buffer)
    }

    /// See [`Group::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.in_place(self.0.draft(ExclusiveScan).op(op).on(&buffer)?, buffer)
    }

    /// See [`Group::barrier`].
    #[track_caller]
    pub fn barrier(self) -> Result<()> {
        self.in_place::<u8>(self.0.draft(Barrier).on(&NOTHING)?, &mut [])
    }

    /// See [`Group::all_gather_into`].
    #[track_caller]
    pub fn all_gather<T: Element>(self, part: &[T], whole: &mut [T]) -> Result<()> {
        self.filling(self.0.draft(AllGather).parts_of(T::DTYPE, part.len())?, part, whole)
    }

    /// See [`Group::gather_into`].
    #[track_caller]
    pub fn gather<T: Element>(self, part: &[T], whole: &mut [T], root: usize) -> Result<()> {
        self.filling(self.0.draft(Gather).root(root).parts_of(T::DTYPE, part.len())?, part, whole)
    }

    /// See [`Group::scatter_into`].
    #[track_caller]
    pub fn scatter<T: Element>(self, whole: &[T], part: &mut [T], root: usize) -> Result<()> {
        self.filling(self.0.draft(Scatter).root(root).parts_of(T::DTYPE, part.len())?, whole, part)
    }

    /// See [`Group::reduce_scatter_into`].
    #[track_caller]
    pub fn reduce_scatter<T: Element>(self, whole: &[T], part: &mut [T], op: ReduceOp) -> Result<()> {
        self.filling(self.0.draft(ReduceScatter).op(op).split_of(T::DTYPE, whole.len())?, whole, part)
    }

    /// See [`Group::all_to_all_into`].
    #[track_caller]
    pub fn all_to_all<T: Element>(self, input: &[T], output: &mut [T]) -> Result<()> {
        self.filling(self.0.draft(AllToAll).split_of(T::DTYPE, input.len())?, input, output)
    }

    /// See [`Group::all_gather_uneven_into`].
    #[track_caller]
    pub fn all_gather_uneven<T: Element>(self, part: &[T], whole: &mut [T], lengths: &[usize]) -> Result<()> {
        self.filling(
            self.0.draft(AllGather).named(Method::AllGatherUneven).parts(T::DTYPE, lengths)?,
            part,
            whole,
        )
    }

    /// See [`Group::gather_uneven_into`].
    #[track_caller]
    pub fn gather_uneven<T: Element>(
        self,
        part: &[T],
        whole: &mut [T],
        lengths: &[usize],
        root: usize,
    ) -> Result<()> {
        self.filling(
            self.0.draft(Gather).named(Method::GatherUneven).root(root).parts(T::DTYPE, lengths)?,
            part,
            whole,
        )
    }

    /// See [`Group::scatter_uneven_into`].
    #[track_caller]
    pub fn scatter_uneven<T: Element>(
        self,
        whole: &[T],
        part: &mut [T],
        lengths: &[usize],
        root: usize,
    ) -> Result<()> {
        self.filling(
            self.0.draft(Scatter).named(Method::ScatterUneven).root(root).parts(T::DTYPE, lengths)?,
            whole,
            part,
        )
    }

    /// See [`Group::reduce_scatter_uneven_into`].
    #[track_caller]
    pub fn reduce_scatter_uneven<T: Element>(
        self,
        whole: &[T],
        part: &mut [T],
        lengths: &[usize],
        op: ReduceOp,
    ) -> Result<()> {
        self.filling(
            self.0.draft(ReduceScatter).named(Method::ReduceScatterUneven).op(op).parts(T::DTYPE, lengths)?,
            whole,
            part,
        )
    }

    /// See [`Group::all_to_all_uneven_into`].
    #[track_caller]
    pub fn all_to_all_uneven<T: Element>(
        self,
        input: &[T],
        output: &mut [T],
        sent: &[usize],
        received: &[usize],
    ) -> Result<()> {
        self.filling(
            self.0.draft(AllToAll).named(Method::AllToAllUneven).exchange(T::DTYPE, sent, received)?,
            input,
            output,
        )
    }

    /// See [`Group::all_reduce_coalesced`].
    #[track_caller]
    pub fn all_reduce_coalesced<T: Element>(self, buffers: &mut [&mut [T]], op: ReduceOp) -> Result<()> {
        let call = self.0.draft(AllReduce).named(Method::AllReduceCoalesced).op(op).on_all(buffers)?;
        self.0.run(call, Pair(NOTHING, Joined::new(reborrow(buffers), 1))).map(drop)
    }

    /// See [`Group::broadcast_coalesced`].
    #[track_caller]
    pub fn broadcast_coalesced<T: Element>(self, buffers: &mut [&mut [T]], root: usize) -> Result<()> {
        let call = self.0.draft(Broadcast).named(Method::BroadcastCoalesced).root(root).on_all(buffers)?;
        self.0.run(call, Pair(NOTHING, Joined::new(reborrow(buffers), 1))).map(drop)
    }

    /// See [`Group::all_gather_coalesced`].
    #[track_caller]
    pub fn all_gather_coalesced<T: Element>(self, parts: &[&[T]], wholes: &mut [&mut [T]]) -> Result<()> {
        let call = self.0.draft(AllGather).named(Method::AllGatherCoalesced).between(parts, wholes)?;
        self.0
            .run(call, Pair(Joined::new(parts.to_vec(), 1), Joined::new(reborrow(wholes), self.0.size())))
            .map(drop)
    }

    /// See [`Group::reduce_scatter_coalesced`].
    #[track_caller]
    pub fn reduce_scatter_coalesced<T: Element>(
        self,
        wholes: &[&[T]],
        parts: &mut [&mut [T]],
        op: ReduceOp,
    ) -> Result<()> {
        let call = self
            .0
            .draft(ReduceScatter)
            .named(Method::ReduceScatterCoalesced)
            .op(op)
            .between(parts, wholes)?;
        self.0
            .run(call, Pair(Joined::new(wholes.to_vec(), self.0.size()), Joined::new(reborrow(parts), 1)))
            .map(drop)
    }

    /// See [`Group::send`]. Two ranks that both send before they receive need [`batch`](Self::batch).
    #[track_caller]
    pub fn send<T: Element>(self, buffer: &[T], to: usize, tag: u32) -> Result<()> {
        self.0.run(self.0.letter(Method::Send, &buffer, Some(to), tag)?, Pair(buffer, NOTHING)).map(drop)
    }

    /// See [`Group::recv`].
    #[track_caller]
    pub fn recv<T: Element>(self, buffer: &mut [T], from: usize, tag: u32) -> Result<()> {
        self.0.run(self.0.letter(Method::Recv, &buffer, Some(from), tag)?, Pair(NOTHING, buffer)).map(drop)
    }

    /// See [`Group::recv_any`]. Returns the sender's rank.
    #[track_caller]
    pub fn recv_any<T: Element>(self, buffer: &mut [T], tag: u32) -> Result<usize> {
        let success = self.0.run(self.0.letter(Method::Recv, &buffer, None, tag)?, Pair(NOTHING, buffer))?;
        self.0.sender(success)
    }

    /// See [`Group::batch`].
    #[track_caller]
    pub fn batch<'b, T: Element>(
        self,
        transfers: impl IntoIterator<Item = Transfer<&'b [T], &'b mut [T]>>,
    ) -> Result<()> {
        self.0.run_batch(transfers.into_iter().collect())
    }

    #[track_caller]
    #[inline(always)]
    fn in_place<T: Element>(self, call: Call, buffer: &mut [T]) -> Result<()> {
        self.0.run(call, Pair(NOTHING, buffer)).map(drop)
    }

    #[track_caller]
    #[inline(always)]
    fn filling<T: Element>(self, shape: Shape, input: &[T], output: &mut [T]) -> Result<()> {
        self.0.run(shape.fit(&input, &output)?, Pair(input, output)).map(drop)
    }
}

fn reborrow<'a, T>(buffers: &'a mut [&mut [T]]) -> Vec<&'a mut [T]> {
    buffers.iter_mut().map(|buffer| &mut **buffer).collect()
}

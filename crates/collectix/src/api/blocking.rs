//! The calls on borrowed memory.

use collectix_core::algorithm::Collective::*;

use collectix_core::signature::Method;

use super::descriptor::Descriptor;
use super::memory::{NOTHING, Pair};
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
        self.0.run_into(Descriptor::of(AllReduce).op(op), &[], buffer)
    }

    /// See [`Group::reduce`].
    #[track_caller]
    pub fn reduce<T: Element>(self, buffer: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        self.0.run_into(Descriptor::of(Reduce).op(op).root(root), &[], buffer)
    }

    /// See [`Group::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Element>(self, buffer: &mut [T], root: usize) -> Result<()> {
        self.0.run_into(Descriptor::of(Broadcast).root(root), &[], buffer)
    }

    /// See [`Group::scan`].
    #[track_caller]
    pub fn scan<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.0.run_into(Descriptor::of(Scan).op(op), &[], buffer)
    }

    /// See [`Group::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Element>(self, buffer: &mut [T], op: ReduceOp) -> Result<()> {
        self.0.run_into(Descriptor::of(ExclusiveScan).op(op), &[], buffer)
    }

    /// See [`Group::barrier`].
    #[track_caller]
    pub fn barrier(self) -> Result<()> {
        self.0.run_into::<u8>(Descriptor::of(Barrier), &[], &mut [])
    }

    /// See [`Group::all_gather_into`].
    #[track_caller]
    pub fn all_gather<T: Element>(self, part: &[T], whole: &mut [T]) -> Result<()> {
        self.0.run_into(Descriptor::of(AllGather), part, whole)
    }

    /// See [`Group::gather_into`].
    #[track_caller]
    pub fn gather<T: Element>(self, part: &[T], whole: &mut [T], root: usize) -> Result<()> {
        self.0.run_into(Descriptor::of(Gather).root(root), part, whole)
    }

    /// See [`Group::scatter_into`].
    #[track_caller]
    pub fn scatter<T: Element>(self, whole: &[T], part: &mut [T], root: usize) -> Result<()> {
        self.0.run_into(Descriptor::of(Scatter).root(root), whole, part)
    }

    /// See [`Group::reduce_scatter_into`].
    #[track_caller]
    pub fn reduce_scatter<T: Element>(self, whole: &[T], part: &mut [T], op: ReduceOp) -> Result<()> {
        self.0.run_into(Descriptor::of(ReduceScatter).op(op), whole, part)
    }

    /// See [`Group::all_to_all_into`].
    #[track_caller]
    pub fn all_to_all<T: Element>(self, input: &[T], output: &mut [T]) -> Result<()> {
        self.0.run_into(Descriptor::of(AllToAll), input, output)
    }

    /// See [`Group::all_gather_uneven_into`].
    #[track_caller]
    pub fn all_gather_uneven<T: Element>(self, part: &[T], whole: &mut [T], lengths: &[usize]) -> Result<()> {
        self.0.run_into(Descriptor::of(AllGather).uneven(lengths), part, whole)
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
        self.0.run_into(Descriptor::of(Gather).root(root).uneven(lengths), part, whole)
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
        self.0.run_into(Descriptor::of(Scatter).root(root).uneven(lengths), whole, part)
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
        self.0.run_into(Descriptor::of(ReduceScatter).op(op).uneven(lengths), whole, part)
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
        self.0.run_into(Descriptor::of(AllToAll).pairwise(sent, received), input, output)
    }

    /// See [`Group::all_reduce_coalesced`].
    #[track_caller]
    pub fn all_reduce_coalesced<T: Element>(self, buffers: &mut [&mut [T]], op: ReduceOp) -> Result<()> {
        self.0.run_on_lists(Descriptor::of(AllReduce).coalesced().op(op), &[], buffers)
    }

    /// See [`Group::broadcast_coalesced`].
    #[track_caller]
    pub fn broadcast_coalesced<T: Element>(self, buffers: &mut [&mut [T]], root: usize) -> Result<()> {
        self.0.run_on_lists(Descriptor::of(Broadcast).coalesced().root(root), &[], buffers)
    }

    /// See [`Group::all_gather_coalesced`].
    #[track_caller]
    pub fn all_gather_coalesced<T: Element>(self, parts: &[&[T]], wholes: &mut [&mut [T]]) -> Result<()> {
        self.0.run_on_lists(Descriptor::of(AllGather).coalesced(), parts, wholes)
    }

    /// See [`Group::reduce_scatter_coalesced`].
    #[track_caller]
    pub fn reduce_scatter_coalesced<T: Element>(
        self,
        wholes: &[&[T]],
        parts: &mut [&mut [T]],
        op: ReduceOp,
    ) -> Result<()> {
        self.0.run_on_lists(Descriptor::of(ReduceScatter).coalesced().op(op), wholes, parts)
    }

    /// See [`Group::send`]. Two ranks that both send before they receive need [`batch`](Self::batch).
    #[track_caller]
    pub fn send<T: Element>(self, buffer: &[T], to: usize, tag: u32) -> Result<()> {
        self.0.run(self.0.message(Method::Send, &buffer, Some(to), tag)?, Pair(buffer, NOTHING)).map(drop)
    }

    /// See [`Group::recv`].
    #[track_caller]
    pub fn recv<T: Element>(self, buffer: &mut [T], from: usize, tag: u32) -> Result<()> {
        self.0.run(self.0.message(Method::Recv, &buffer, Some(from), tag)?, Pair(NOTHING, buffer)).map(drop)
    }

    /// See [`Group::recv_any`]. Returns the sender's rank.
    #[track_caller]
    pub fn recv_any<T: Element>(self, buffer: &mut [T], tag: u32) -> Result<usize> {
        let success = self.0.run(self.0.message(Method::Recv, &buffer, None, tag)?, Pair(NOTHING, buffer))?;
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
}

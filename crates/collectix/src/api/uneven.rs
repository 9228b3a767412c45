//! The collectives whose parts differ in length.

use collectix_core::algorithm::Collective::*;

use super::Group;
use super::descriptor::Descriptor;
use crate::{Buffer, BufferMut, ReduceOp, Work};

/// # Uneven collectives
///
/// `lengths` has the length of each rank's part, which may be zero, and is the same on all ranks.
///
/// ```
/// let parts = [vec![1, 2, 3], vec![], vec![4]];
/// let groups = collectix::local(3)?;
/// let works: Vec<_> = groups.iter().zip(parts).map(|(group, part)| group.all_gather_uneven(part, &[3, 0, 1])).collect();
/// for work in works {
///     assert_eq!(work.wait()?, [1, 2, 3, 4]);
/// }
/// # Ok::<(), collectix::Error>(())
/// ```
impl Group {
    /// [`all_gather`](Self::all_gather) of parts with these lengths.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather_uneven<I: Buffer + 'static>(
        &self,
        part: I,
        lengths: &[usize],
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(AllGather).uneven(lengths), part, 0)
    }

    /// [`all_gather_uneven`](Self::all_gather_uneven) into `whole`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather_uneven_into<I, O>(&self, part: I, whole: O, lengths: &[usize]) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(AllGather).uneven(lengths), part, whole)
    }

    /// [`gather`](Self::gather) of parts with these lengths.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn gather_uneven<I: Buffer + 'static>(
        &self,
        part: I,
        lengths: &[usize],
        root: usize,
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(Gather).root(root).uneven(lengths), part, 0)
    }

    /// [`gather_uneven`](Self::gather_uneven) into `whole`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn gather_uneven_into<I, O>(&self, part: I, whole: O, lengths: &[usize], root: usize) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(Gather).root(root).uneven(lengths), part, whole)
    }

    /// [`scatter`](Self::scatter) of parts with these lengths.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn scatter_uneven<I: Buffer + 'static>(
        &self,
        whole: I,
        lengths: &[usize],
        root: usize,
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(Scatter).root(root).uneven(lengths), whole, 0)
    }

    /// [`scatter_uneven`](Self::scatter_uneven) into `part`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn scatter_uneven_into<I, O>(&self, whole: I, part: O, lengths: &[usize], root: usize) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(Scatter).root(root).uneven(lengths), whole, part)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of parts with these lengths.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn reduce_scatter_uneven<I: Buffer + 'static>(
        &self,
        whole: I,
        lengths: &[usize],
        op: ReduceOp,
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(ReduceScatter).op(op).uneven(lengths), whole, 0)
    }

    /// [`reduce_scatter_uneven`](Self::reduce_scatter_uneven) into `part`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn reduce_scatter_uneven_into<I, O>(
        &self,
        whole: I,
        part: O,
        lengths: &[usize],
        op: ReduceOp,
    ) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(ReduceScatter).op(op).uneven(lengths), whole, part)
    }

    /// [`all_to_all`](Self::all_to_all) that sends `sent[r]` elements to rank `r` and receives `received[r]`
    /// from it. Here alone each rank has its own lengths, and each pair of ranks must agree.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_to_all_uneven<I: Buffer + 'static>(
        &self,
        input: I,
        sent: &[usize],
        received: &[usize],
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(AllToAll).pairwise(sent, received), input, 0)
    }

    /// [`all_to_all_uneven`](Self::all_to_all_uneven) into `output`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_to_all_uneven_into<I, O>(
        &self,
        input: I,
        output: O,
        sent: &[usize],
        received: &[usize],
    ) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(AllToAll).pairwise(sent, received), input, output)
    }
}

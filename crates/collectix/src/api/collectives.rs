//! The collectives whose parts are all of one length.

use collectix_core::algorithm::Collective::*;

use super::Group;
use super::descriptor::Descriptor;
use super::memory::{NOTHING, Pair};
use crate::{Buffer, BufferMut, DType, ReduceOp, Work};

/// # Collectives
///
/// A call takes its buffers and returns them through its [`Work`], or through
/// [`Error::take_buffer`](crate::Error::take_buffer) if it fails. Where there is a separate output,
/// the plain form allocates it and the `_into` form fills the caller's. A *whole* is all ranks' *parts*
/// end to end, in the order of their ranks.
impl Group {
    /// Reduces the buffers element by element, and leaves the result on every rank.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    #[inline]
    pub fn all_reduce<B: BufferMut + 'static>(&self, buffer: B, op: ReduceOp) -> Work<B> {
        self.start_in_place(Descriptor::of(AllReduce).op(op), buffer)
    }

    /// Reduces the buffers into the root's. The others are left as they were.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn reduce<B: BufferMut + 'static>(&self, buffer: B, op: ReduceOp, root: usize) -> Work<B> {
        self.start_in_place(Descriptor::of(Reduce).op(op).root(root), buffer)
    }

    /// Copies the root's buffer into everyone's.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn broadcast<B: BufferMut + 'static>(&self, buffer: B, root: usize) -> Work<B> {
        self.start_in_place(Descriptor::of(Broadcast).root(root), buffer)
    }

    /// Leaves on each rank the reduction of its own buffer and those of all lower ranks.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn scan<B: BufferMut + 'static>(&self, buffer: B, op: ReduceOp) -> Work<B> {
        self.start_in_place(Descriptor::of(Scan).op(op), buffer)
    }

    /// Leaves on each rank the reduction of the buffers of all lower ranks. Rank 0's is left as it was.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn exclusive_scan<B: BufferMut + 'static>(&self, buffer: B, op: ReduceOp) -> Work<B> {
        self.start_in_place(Descriptor::of(ExclusiveScan).op(op), buffer)
    }

    /// Ends on no rank until all have called it.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn barrier(&self) -> Work<()> {
        self.start(
            Descriptor::of(Barrier).check(self, DType::U8, 0, 0),
            Pair(NOTHING, NOTHING),
            |_, result| result.map(drop),
        )
    }

    /// Gives every rank the whole.
    ///
    /// ```
    /// let works: Vec<_> = collectix::local(3)?.iter().map(|group| group.all_gather([group.rank(), 9])).collect();
    /// for work in works {
    ///     assert_eq!(work.wait()?, [0, 9, 1, 9, 2, 9]);
    /// }
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather<I: Buffer + 'static>(&self, part: I) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(AllGather), part, 0)
    }

    /// [`all_gather`](Self::all_gather) into `whole`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather_into<I, O>(&self, part: I, whole: O) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(AllGather), part, whole)
    }

    /// Gives the root the whole, and the others an empty vector.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn gather<I: Buffer + 'static>(&self, part: I, root: usize) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(Gather).root(root), part, 0)
    }

    /// [`gather`](Self::gather) into `whole`, which is ignored except at the root.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn gather_into<I, O>(&self, part: I, whole: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(Gather).root(root), part, whole)
    }

    /// Gives each rank its part, of `part_len` elements, of the root's `whole`. The others' is ignored.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn scatter<I: Buffer + 'static>(
        &self,
        whole: I,
        part_len: usize,
        root: usize,
    ) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(Scatter).root(root), whole, part_len)
    }

    /// [`scatter`](Self::scatter) into `part`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn scatter_into<I, O>(&self, whole: I, part: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(Scatter).root(root), whole, part)
    }

    /// Reduces the wholes element by element, and gives each rank its part of the result. For a length
    /// that the ranks do not divide, there is [`reduce_scatter_uneven`](Self::reduce_scatter_uneven).
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn reduce_scatter<I: Buffer + 'static>(&self, whole: I, op: ReduceOp) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(ReduceScatter).op(op), whole, 0)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into `part`. The whole is left as it was.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn reduce_scatter_into<I, O>(&self, whole: I, part: O, op: ReduceOp) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(ReduceScatter).op(op), whole, part)
    }

    /// Sends part `r` of `input` to rank `r`. Part `r` of the result is what rank `r` sent here.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_to_all<I: Buffer + 'static>(&self, input: I) -> Work<Vec<I::Element>> {
        self.start_allocating(Descriptor::of(AllToAll), input, 0)
    }

    /// [`all_to_all`](Self::all_to_all) into `output`.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_to_all_into<I, O>(&self, input: I, output: O) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_into(Descriptor::of(AllToAll), input, output)
    }
}

//! Collectives over several buffers at once.

use collectix_core::algorithm::Collective::*;
use collectix_core::call::Call;
use collectix_core::layout::Layout;
use collectix_core::signature::Method;

use super::memory::{Joined, NOTHING, Pair};
use super::shape::Draft;
use super::{Group, hand_back};
use crate::buffer::len;
use crate::error::Result;
use crate::{Buffer, BufferMut, DType, Element, ReduceOp, Work};

/// # Coalesced collectives
///
/// Each does what one call for each buffer would, as a single call with a single call's latency. The
/// buffers are not copied together. All ranks must pass buffers of the same lengths in the same order.
impl Group {
    /// [`all_reduce`](Self::all_reduce) on each buffer.
    #[track_caller]
    pub fn all_reduce_coalesced<B: BufferMut + 'static>(
        &self,
        buffers: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        self.all_in_place(
            self.draft(AllReduce).named(Method::AllReduceCoalesced).op(op).on_all(&buffers),
            buffers,
        )
    }

    /// [`broadcast`](Self::broadcast) on each buffer.
    #[track_caller]
    pub fn broadcast_coalesced<B: BufferMut + 'static>(&self, buffers: Vec<B>, root: usize) -> Work<Vec<B>> {
        self.all_in_place(
            self.draft(Broadcast).named(Method::BroadcastCoalesced).root(root).on_all(&buffers),
            buffers,
        )
    }

    /// [`all_gather_into`](Self::all_gather_into) from each part to the whole of the same index.
    #[track_caller]
    pub fn all_gather_coalesced<I, O>(&self, parts: Vec<I>, wholes: Vec<O>) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        let call = self.draft(AllGather).named(Method::AllGatherCoalesced).between(&parts, &wholes);
        self.filling_all(call, Joined::new(parts, 1), Joined::new(wholes, self.size()))
    }

    /// [`reduce_scatter_into`](Self::reduce_scatter_into) from each whole to the part of the same index.
    #[track_caller]
    pub fn reduce_scatter_coalesced<I, O>(
        &self,
        wholes: Vec<I>,
        parts: Vec<O>,
        op: ReduceOp,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        let call =
            self.draft(ReduceScatter).named(Method::ReduceScatterCoalesced).op(op).between(&parts, &wholes);
        self.filling_all(call, Joined::new(wholes, self.size()), Joined::new(parts, 1))
    }

    /// Reduces all ranks' replicas together, and leaves the result in every one of them. This is for a
    /// rank that drives several GPUs. The replicas are device buffers of one length, and every rank has
    /// equally many. An average divides by the number of all replicas.
    #[track_caller]
    pub fn all_reduce_replicas<B: BufferMut + 'static>(
        &self,
        mut replicas: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        let draft = self.draft(AllReduce).named(Method::AllReduceReplicas).op(op);
        let call = match u16::try_from(replicas.len()) {
            Ok(0) | Err(_) => Err(draft
                .refuse(format!("there are {} replicas, and there must be from 1 to 65535", replicas.len()))),
            _ if matches!(op, ReduceOp::PreMulSum(_)) => {
                Err(draft.refuse("replicas cannot be premultiplied"))
            }
            _ if lengths(&replicas).any(|length| length != len(&replicas[0])) => {
                Err(draft.refuse("the replicas differ in length"))
            }
            _ if replicas.iter_mut().any(|replica| replica.elements_mut().device().is_none()) => {
                Err(draft.refuse("a replica is not on a device"))
            }
            // Empty ones are not staged, and have nothing to fold.
            Ok(_) if len(&replicas[0]) == 0 => draft.on(&replicas[0]),
            Ok(count) => draft.on(&replicas[0]).map(|call| call.replicated(count)),
        };
        self.all_in_place(call, replicas)
    }

    #[track_caller]
    fn all_in_place<B: BufferMut + 'static>(&self, call: Result<Call>, buffers: Vec<B>) -> Work<Vec<B>> {
        self.start(call, Pair(NOTHING, Joined::new(buffers, 1)), |Pair(_, all), result| {
            hand_back(all.buffers, result)
        })
    }

    #[track_caller]
    fn filling_all<I, O>(
        &self,
        call: Result<Call>,
        inputs: Joined<I>,
        outputs: Joined<O>,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + 'static,
        O: BufferMut + 'static,
    {
        self.start(call, Pair(inputs, outputs), |Pair(inputs, outputs), result| {
            hand_back((inputs.buffers, outputs.buffers), result)
        })
    }
}

impl Draft<'_> {
    /// In place on all these buffers.
    pub fn on_all<B: Buffer>(self, buffers: &[B]) -> Result<Call> {
        self.over(B::Element::DTYPE, lengths(buffers), Layout::Flat)
    }

    /// Between each part and the whole of the same index.
    pub fn between<P: Buffer, W: Buffer>(self, parts: &[P], wholes: &[W]) -> Result<Call> {
        self.between_lengths(P::Element::DTYPE, lengths(parts), lengths(wholes))
    }

    pub fn between_lengths(self, dtype: DType, parts: impl Lengths, wholes: impl Lengths) -> Result<Call> {
        if parts.len() != wholes.len() {
            return Err(self.refuse(format!("there are {} parts for {} wholes", parts.len(), wholes.len())));
        }
        for (index, (part, whole)) in parts.clone().zip(wholes).enumerate() {
            let needed = self.divide(whole)?;
            if part != needed {
                return Err(self
                    .refuse(format!("part {index} has {part} elements, but its whole calls for {needed}")));
            }
        }
        self.over(dtype, parts, Layout::Even)
    }

    pub fn over(self, dtype: DType, lengths: impl Lengths, layout: fn(usize) -> Layout) -> Result<Call> {
        let call = self.call(dtype, layout(lengths.clone().sum()))?;
        Ok(call.agreeing_on(lengths.map(|len| len as u64)))
    }
}

/// The number of elements in each of some buffers.
pub(super) trait Lengths: ExactSizeIterator<Item = usize> + Clone {}

impl<I: ExactSizeIterator<Item = usize> + Clone> Lengths for I {}

fn lengths<B: Buffer>(buffers: &[B]) -> impl Lengths {
    buffers.iter().map(len)
}

//! Collectives over several buffers at once.

use collectix_core::algorithm::Collective::*;
use collectix_core::signature::Method;

use super::descriptor::Descriptor;
use super::memory::{Concatenated, NOTHING, Pair};
use super::submit::lengths;
use super::{Group, hand_back};
use crate::buffer::len;
use crate::{Buffer, BufferMut, Element, ReduceOp, Work};

/// # Coalesced collectives
///
/// Each does what one call for each buffer would, as a single call with a single call's latency. The
/// buffers are not copied together. All ranks must pass buffers of the same lengths in the same order.
impl Group {
    /// [`all_reduce`](Self::all_reduce) on each buffer.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_reduce_coalesced<B: BufferMut + 'static>(
        &self,
        buffers: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        self.start_on_lists(
            Descriptor::of(AllReduce).coalesced().op(op),
            Vec::<B>::new(),
            buffers,
            |_, buffers| buffers,
        )
    }

    /// [`broadcast`](Self::broadcast) on each buffer.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn broadcast_coalesced<B: BufferMut + 'static>(&self, buffers: Vec<B>, root: usize) -> Work<Vec<B>> {
        self.start_on_lists(
            Descriptor::of(Broadcast).coalesced().root(root),
            Vec::<B>::new(),
            buffers,
            |_, buffers| buffers,
        )
    }

    /// [`all_gather_into`](Self::all_gather_into) from each part to the whole of the same index.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather_coalesced<I, O>(&self, parts: Vec<I>, wholes: Vec<O>) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        self.start_on_lists(Descriptor::of(AllGather).coalesced(), parts, wholes, |parts, wholes| {
            (parts, wholes)
        })
    }

    /// [`reduce_scatter_into`](Self::reduce_scatter_into) from each whole to the part of the same index.
    #[doc = cancel_safety!(collective)]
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
        self.start_on_lists(
            Descriptor::of(ReduceScatter).coalesced().op(op),
            wholes,
            parts,
            |wholes, parts| (wholes, parts),
        )
    }

    /// Reduces all ranks' replicas together, and leaves the result in every one of them. This is for a
    /// rank that drives several GPUs. The replicas are device buffers of one length, and every rank has
    /// equally many. An average divides by the number of all replicas.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_reduce_replicas<B: BufferMut + 'static>(
        &self,
        mut replicas: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        let descriptor = Descriptor::of(AllReduce).named(Method::AllReduceReplicas).op(op);
        let call = match u16::try_from(replicas.len()) {
            Ok(0) | Err(_) => Err(descriptor
                .refuse(format!("there are {} replicas, and there must be from 1 to 65535", replicas.len()))),
            _ if matches!(op, ReduceOp::PreMulSum(_)) => {
                Err(descriptor.refuse("replicas cannot be premultiplied"))
            }
            _ if lengths(&replicas).any(|length| length != len(&replicas[0])) => {
                Err(descriptor.refuse("the replicas differ in length"))
            }
            _ if replicas.iter_mut().any(|replica| replica.elements_mut().device().is_none()) => {
                Err(descriptor.refuse("a replica is not on a device"))
            }
            Ok(count) => {
                let call = descriptor.check(self, B::Element::DTYPE, 0, len(&replicas[0]));
                // Empty replicas are not staged, and have nothing to fold.
                call.map(|call| if len(&replicas[0]) == 0 { call } else { call.replicated(count) })
            }
        };
        self.start(
            self.admit(call),
            Pair(NOTHING, Concatenated::new(replicas, 1)),
            |Pair(_, replicas), result| hand_back(replicas.buffers, result),
        )
    }
}

//! A receive that learns its length from its message. Inboxes and values are made of it.

use collectix_core::engine::Request;
use collectix_core::frame::MAX_PAYLOAD;
use collectix_core::operation::Buffers;
use collectix_core::signature::{Method, Signature};

use super::Group;
use super::memory::Sink;
use super::receipt::Receipt;
use crate::error::Result;
use crate::progress::OwnedBuffers;
use crate::{DType, Element, Work};

/// A message, and the rank of its sender.
pub(super) type Received<M> = (M, usize);

/// The signature of a receive of up to `limit` bytes, with further flags.
pub(super) fn signature(dtype: DType, limit: usize, flags: u32) -> Signature {
    Signature {
        digest: Signature::ANY_LENGTH | flags,
        ..Signature::new(Method::Recv, dtype, limit / dtype.size())
    }
}

impl Group {
    /// Starts a receive whose request has such a [`signature`]. It yields nothing if it has passed over the placeholder of a
    /// send that was refused.
    #[track_caller]
    pub(super) fn recv_any_length<T: Element>(
        &self,
        request: Result<Request>,
        receipt: Option<Receipt>,
    ) -> Work<Option<Received<Vec<T>>>> {
        let group = self.clone();
        self.start(
            request,
            Growing { elements: Vec::new(), len: None },
            move |Growing { mut elements, len }, result| {
                receipt.iter().filter(|_| len.is_some()).for_each(|receipt| receipt.note(&result));
                let sender = group.sender(result?)?;
                // A simulation that only times its calls has written nothing.
                elements.resize(len.unwrap_or(0), T::default());
                Ok(len.map(|_| (elements, sender)))
            },
        )
    }
}

/// An output that is zeroed only as its bytes arrive, because zeroing all of a long one would hold the rank's lock.
struct Growing<T> {
    elements: Vec<T>,
    /// Known once a message has been matched.
    len: Option<usize>,
}

impl<T: Element> Buffers for Growing<T> {
    fn view(&mut self, _: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let at = output_at.unwrap_or(0);
        let needed = (at + MAX_PAYLOAD).div_ceil(size_of::<T>()).min(self.len.unwrap_or(0));
        self.elements.resize(needed.max(self.elements.len()), T::default());
        (&[], self.elements.write_from(at))
    }
}

impl<T: Element> OwnedBuffers for Growing<T> {
    fn reserve(&mut self, bytes: usize) -> bool {
        let len = *self.len.insert(bytes / size_of::<T>());
        self.elements.try_reserve_exact(len).is_ok()
    }
}

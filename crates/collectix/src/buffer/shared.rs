//! A buffer that the other ranks of a host read in place.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};

use collectix_core::dtype::{NoMemory, try_zeroed};
use collectix_core::link::MIN_LOAN_BYTES;

use super::lendable::LendableMemory;
use crate::Element;
use crate::platform::host;

/// Elements that the other ranks of this host read where they lie, so that a collective need not copy them into a link.
/// [`Group::alloc`](crate::Group::alloc) makes one.
///
/// To its owner it is a slice like any other. No other rank of the host writes it, and they read it only during a
/// collective that it was given to. Any part of it may go to any call, on any group, and the other ranks may pass any kind
/// of buffer to the same call. The result has the same bits as on a `Vec`.
///
/// Over RDMA, a peer's adapter also writes long payloads straight into it, during a call that it is the output of.
///
/// A forked child may not get a copy of the elements. It may see its parent's later writes, and zeros once the parent has
/// dropped the buffer. So copy what a child needs before the fork.
pub struct SharedBuffer<T>(Storage<T>);

enum Storage<T> {
    Lendable(LendableMemory),
    Private(Vec<T>),
}

impl<T: Element> SharedBuffer<T> {
    /// `len` zeros. They are in private memory unless they `may_be_shared`, are many enough to be lent, and can be shared.
    pub(crate) fn zeroed(len: usize, may_be_shared: bool) -> Result<Self, NoMemory> {
        let bytes = len.saturating_mul(size_of::<T>());
        if may_be_shared && bytes >= MIN_LOAN_BYTES {
            // Shared memory of any size can be made, and fails only when it is touched.
            Vec::<u8>::new().try_reserve_exact(bytes).map_err(|_| NoMemory(bytes))?;
            if let Ok(memory) = LendableMemory::new(bytes)
                && host::share_with_forks(memory.mapping()).is_ok()
            {
                return Ok(Self(Storage::Lendable(memory)));
            }
        }
        try_zeroed(len).map(|elements| Self(Storage::Private(elements)))
    }
}

fn elements_of<T>(memory: &LendableMemory) -> *mut [T] {
    std::ptr::slice_from_raw_parts_mut(
        memory.mapping().as_mut_ptr().cast(),
        memory.mapping().len() / size_of::<T>(),
    )
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            // SAFETY: a mapping is aligned to a page, and zeros are valid elements. Only an RDMA adapter writes it
            // from outside, and only while a call holds it.
            Storage::Lendable(memory) => unsafe { &*elements_of(memory) },
            Storage::Private(elements) => elements,
        }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            // SAFETY: as above. Peers use nothing that they have read after the call that lent it has ended.
            Storage::Lendable(memory) => unsafe { &mut *elements_of(memory) },
            Storage::Private(elements) => elements,
        }
    }
}

impl<T> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        if let Storage::Lendable(memory) = &mut self.0 {
            memory.discard();
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

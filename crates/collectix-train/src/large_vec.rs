//! A vector that is filled a slice at a time, and is freed on another thread if it is large.

use std::mem::replace;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use collectix::{Buffer, BufferMut, Element, Elements, ElementsMut, Group, SharedBuffer};

use crate::pace::{PAGE_FAULT_COST, Pacer, SLICE, run_unpaced, slices};

pub(crate) struct LargeVec<T: Element>(Storage<T>);

enum Storage<T> {
    Heap(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Element> LargeVec<T> {
    /// A vector of zeros. The worker takes the page faults of a large one, since there is no telling what they cost.
    pub async fn zeroed(len: usize, group: &Group) -> collectix::Result<Self> {
        Self::touched(Storage::Heap(Vec::with_capacity(len)), len, group).await
    }

    /// The same, for a vector that the other ranks of the host read in place.
    pub async fn shared(len: usize, group: &Group) -> collectix::Result<Self> {
        Self::touched(Storage::Shared(group.alloc(len)?), len, group).await
    }

    /// Sets the length. If that needs more room, the old elements are replaced by zeros rather than moved.
    pub async fn set_len(&mut self, len: usize, pacer: &mut Pacer) {
        if len > self.capacity() || matches!(&self.0, Storage::Shared(elements) if elements.len() != len) {
            *self = Vec::with_capacity(len).into();
        }
        if let Storage::Heap(elements) = &mut self.0 {
            elements.truncate(len);
            for slice in slices(len - elements.len()) {
                elements.resize(elements.len() + slice.len(), T::default());
                pacer.spend(PAGE_FAULT_COST * slice.len()).await;
            }
        }
    }

    /// Replaces a vector of any other length by zeros that the other ranks of the host read in place.
    pub async fn set_shared_len(&mut self, len: usize, group: &Group, pacer: &mut Pacer) {
        if self.len() != len {
            *self = group.alloc(len).map_or_else(|_| Self::default(), |zeros| Self(Storage::Shared(zeros)));
            self.touch(len, pacer).await;
        }
    }

    async fn touched(storage: Storage<T>, len: usize, group: &Group) -> collectix::Result<Self> {
        let touch = move || {
            let mut zeros = Self(storage);
            run_unpaced(zeros.touch(len, &mut Pacer::default()));
            zeros
        };
        if len > SLICE { group.run_on_worker(touch).await } else { Ok(touch()) }
    }

    /// Takes the page faults of a new vector, a few at a time.
    async fn touch(&mut self, len: usize, pacer: &mut Pacer) {
        for slice in slices(self.len()) {
            self[slice.clone()].fill(T::default());
            pacer.spend(PAGE_FAULT_COST * slice.len()).await;
        }
        self.set_len(len, pacer).await;
    }

    fn capacity(&self) -> usize {
        match &self.0 {
            Storage::Heap(elements) => elements.capacity(),
            Storage::Shared(elements) => elements.len(),
        }
    }
}

impl<T: Element> Default for LargeVec<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T: Element> From<Vec<T>> for LargeVec<T> {
    fn from(elements: Vec<T>) -> Self {
        Self(Storage::Heap(elements))
    }
}

/// The memory is still freed on another thread, whichever slice of it is dropped last.
impl From<LargeVec<u8>> for Bytes {
    fn from(bytes: LargeVec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

impl AsRef<[u8]> for LargeVec<u8> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T: Element> Drop for LargeVec<T> {
    fn drop(&mut self) {
        if self.capacity() > SLICE {
            collectix::dispose(replace(&mut self.0, Storage::Heap(Vec::new())));
        }
    }
}

impl<T: Element> Deref for LargeVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Heap(elements) => elements,
            Storage::Shared(elements) => elements,
        }
    }
}

impl<T: Element> DerefMut for LargeVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Heap(elements) => elements,
            Storage::Shared(elements) => elements,
        }
    }
}

impl<T: Element> Buffer for LargeVec<T> {
    type Element = T;

    fn elements(&self) -> Elements<'_, T> {
        self[..].into()
    }
}

impl<T: Element> BufferMut for LargeVec<T> {
    fn elements_mut(&mut self) -> ElementsMut<'_, T> {
        (&mut self[..]).into()
    }
}

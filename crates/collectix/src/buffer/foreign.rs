//! Host memory that Rust did not allocate.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::Element;

/// Memory that something other than Rust has allocated, such as a tensor of another framework.
pub struct ForeignBuffer<T> {
    elements: NonNull<[T]>,
    _owner: Box<dyn Send>,
}

// SAFETY: its constructor's caller has promised exclusive access, and elements are `Send`.
unsafe impl<T: Element> Send for ForeignBuffer<T> {}

impl<T: Element> ForeignBuffer<T> {
    /// Wraps `len` elements at `start`. `owner` is dropped with the buffer, on whichever thread that is.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the elements must be aligned, initialised and valid for reads and
    /// writes, and nothing may use them except through this buffer. That holds even if the buffer, or
    /// the [`Work`](crate::Work) that has it, is forgotten. `start` may be null if `len` is zero.
    pub unsafe fn new(start: *mut T, len: usize, owner: impl Send + 'static) -> Self {
        let start = NonNull::new(start).filter(|_| len > 0).unwrap_or(NonNull::dangling());
        Self { elements: NonNull::slice_from_raw_parts(start, len), _owner: Box::new(owner) }
    }
}

impl<T> Deref for ForeignBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: promised at construction.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for ForeignBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: promised at construction.
        unsafe { self.elements.as_mut() }
    }
}

//! What a call can read and write.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::Element;

/// Contiguous elements that a call can read. Implement it to pass a type of your own.
///
/// Both this and [`BufferMut`] are asked for their elements again and again while a call runs, from
/// any thread, so they should be cheap and must give the same elements each time.
///
/// ```
/// use collectix::{Buffer, BufferMut, ReduceOp};
///
/// struct Layer { name: &'static str, gradient: Vec<f32> }
///
/// impl Buffer for Layer {
///     type Element = f32;
///     fn elements(&self) -> &[f32] { &self.gradient }
/// }
///
/// impl BufferMut for Layer {
///     fn elements_mut(&mut self) -> &mut [f32] { &mut self.gradient }
/// }
///
/// # let group = collectix::local(1)?.remove(0);
/// let layer = group.all_reduce(Layer { name: "embedding", gradient: vec![0.5; 64] }, ReduceOp::Avg).wait()?;
/// assert_eq!(layer.name, "embedding");
/// # Ok::<(), collectix::Error>(())
/// ```
pub trait Buffer: Send {
    /// The type of its elements.
    type Element: Element;

    /// Its elements.
    fn elements(&self) -> &[Self::Element];
}

/// Contiguous elements that a call can also write.
pub trait BufferMut: Buffer {
    /// The same elements as [`Buffer::elements`].
    fn elements_mut(&mut self) -> &mut [Self::Element];
}

macro_rules! buffers {
    ($kind:ident: $([$($generics:tt)*] $type:ty),*) => { $(buffers!(@$kind [$($generics)*] $type);)* };
    (@Buffer [$($generics:tt)*] $type:ty) => {
        impl<T: Element, $($generics)*> Buffer for $type {
            type Element = T;

            #[inline]
            fn elements(&self) -> &[T] {
                self
            }
        }
    };
    (@BufferMut [$($generics:tt)*] $type:ty) => {
        buffers!(@Buffer [$($generics)*] $type);

        impl<T: Element, $($generics)*> BufferMut for $type {
            #[inline]
            fn elements_mut(&mut self) -> &mut [T] {
                self
            }
        }
    };
}

buffers!(Buffer: [] &[T], [] Arc<[T]>);
buffers!(BufferMut: [] &mut [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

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

impl<T: Element> Buffer for ForeignBuffer<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        // SAFETY: promised at construction.
        unsafe { self.elements.as_ref() }
    }
}

impl<T: Element> BufferMut for ForeignBuffer<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        // SAFETY: promised at construction.
        unsafe { self.elements.as_mut() }
    }
}

#[inline]
pub(crate) fn bytes<B: Buffer>(buffer: &B) -> &[u8] {
    bytemuck::cast_slice(buffer.elements())
}

/// Only for the engine and the kernels, which leave every `bool` that they write as 0 or 1.
#[inline]
pub(crate) fn bytes_mut<B: BufferMut>(buffer: &mut B) -> &mut [u8] {
    let elements = buffer.elements_mut();
    // SAFETY: elements have no padding, and any bytes make one, save for `bool` as said above.
    unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
}

//! Lends the slices of a blocked caller to the engine, which holds only `'static` operations.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use collectix_core::operation::Buffers;

use super::OpBuffers;

/// Buffers on a blocked caller's stack. A [`BorrowGuard`] keeps the caller there until they are returned.
pub(crate) struct Borrowed(NonNull<dyn Buffers + Send>);

// SAFETY: it stands for a `&mut` to something that is `Send`.
unsafe impl Send for Borrowed {}

impl Borrowed {
    #[inline]
    pub(super) fn get(&mut self) -> &mut dyn Buffers {
        // SAFETY: the lender is blocked until this is returned, and this is the only pointer in use.
        unsafe { self.0.as_mut() }
    }
}

/// Lends `buffers` to `borrower`, which must return them. If it returns anything else, or unwinds, the engine
/// could be left with a dangling pointer, so the process is aborted.
#[inline]
pub(crate) fn lend<R>(
    buffers: &mut (dyn Buffers + Send),
    borrower: impl FnOnce(OpBuffers) -> (OpBuffers, R),
) -> R {
    // SAFETY: the guard is released or dropped before the borrow ends.
    let (borrowed, guard) = unsafe { BorrowGuard::new(buffers) };
    let (returned, result) = borrower(borrowed);
    guard.release(returned);
    result
}

/// Like [`lend`], for several buffers that must come back in the same order.
pub(crate) fn lend_all<B: Buffers + Send, R>(
    buffers: &mut [B],
    borrower: impl FnOnce(Vec<OpBuffers>) -> (Vec<OpBuffers>, R),
) -> R {
    // SAFETY: every guard is released or dropped before the borrow ends.
    let (borrowed, guards): (_, Vec<_>) =
        buffers.iter_mut().map(|buffers| unsafe { BorrowGuard::new(buffers) }).unzip();
    let (returned, result) = borrower(borrowed);
    guards.into_iter().zip(returned).for_each(|(guard, returned)| guard.release(returned));
    result
}

/// Aborts the process when it is dropped, unless it has been given back its [`Borrowed`], which cannot be copied.
struct BorrowGuard(NonNull<dyn Buffers + Send>);

impl BorrowGuard {
    /// # Safety
    /// The guard must not be leaked, nor outlive the borrow.
    #[inline]
    unsafe fn new(buffers: &mut (dyn Buffers + Send)) -> (OpBuffers, Self) {
        let pointer = NonNull::from(buffers);
        // SAFETY: only the lifetime changes, and within it the guard either gets the pointer back or aborts.
        let pointer = unsafe {
            std::mem::transmute::<NonNull<dyn Buffers + Send + '_>, NonNull<dyn Buffers + Send>>(pointer)
        };
        (OpBuffers::Borrowed(Borrowed(pointer)), Self(pointer))
    }

    #[inline]
    fn release(self, returned: OpBuffers) {
        if matches!(returned, OpBuffers::Borrowed(Borrowed(pointer)) if std::ptr::addr_eq(pointer.as_ptr(), self.0.as_ptr()))
        {
            std::mem::forget(self);
        }
    }
}

impl Drop for BorrowGuard {
    fn drop(&mut self) {
        std::process::abort();
    }
}

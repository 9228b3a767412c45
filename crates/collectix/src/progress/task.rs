//! The caller's memory while the engine has it.

#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::NonNull;

use collectix_core::call::Call;
use collectix_core::engine::{Memory, Offload, Staged, Tiles};
use tracing::Span;

use crate::gpu::ccl::Delegate;
use crate::gpu::staging::Stager;

/// Memory that was moved into a call, and can be recognised when it comes back.
pub(crate) trait Job: Memory + Any + Send {}

impl<M: Memory + Any + Send> Job for M {}

pub(crate) enum OpBuffers {
    Owned(Box<dyn Job>),
    Lent(Loan),
    /// Kept from the caller, because a copy that will not end may still touch it.
    Withheld,
}

/// Memory on a blocked caller's stack. It comes with a [`Receipt`].
pub(crate) struct Loan(NonNull<dyn Memory + Send>);

// SAFETY: it stands for a `&mut` to something that is `Send`.
unsafe impl Send for Loan {}

/// Lends `memory` to `borrower` as if for good. The borrower must return that very loan, or the
/// process is aborted, as it is if the borrower unwinds.
#[inline]
pub(crate) fn lend<R>(
    memory: &mut (dyn Memory + Send),
    borrower: impl FnOnce(OpBuffers) -> (OpBuffers, R),
) -> R {
    // SAFETY: the receipt is redeemed or dropped before the borrow ends.
    let (loan, receipt) = unsafe { Receipt::issue(memory) };
    let (returned, result) = borrower(loan);
    receipt.redeem(returned);
    result
}

/// Like [`lend`], for several loans that must come back in the same order.
pub(crate) fn lend_all<M: Memory + Send, R>(
    memories: &mut [M],
    borrower: impl FnOnce(Vec<OpBuffers>) -> (Vec<OpBuffers>, R),
) -> R {
    // SAFETY: every receipt is redeemed or dropped before the borrow ends.
    let (loans, receipts): (_, Vec<_>) =
        memories.iter_mut().map(|memory| unsafe { Receipt::issue(memory) }).unzip();
    let (returned, result) = borrower(loans);
    receipts.into_iter().zip(returned).for_each(|(receipt, returned)| receipt.redeem(returned));
    result
}

/// Aborts the process when dropped, unless it has been shown its loan, which cannot be copied.
struct Receipt(NonNull<dyn Memory + Send>);

impl Receipt {
    /// # Safety
    /// The receipt must not be leaked, nor outlive the borrow.
    #[inline]
    unsafe fn issue(memory: &mut (dyn Memory + Send)) -> (OpBuffers, Self) {
        // SAFETY: only the lifetime changes, and the receipt ends the loan or the process within it.
        let pointer = unsafe {
            std::mem::transmute::<NonNull<dyn Memory + Send + '_>, NonNull<dyn Memory + Send>>(NonNull::from(
                memory,
            ))
        };
        (OpBuffers::Lent(Loan(pointer)), Self(pointer))
    }

    #[inline]
    fn redeem(self, returned: OpBuffers) {
        if matches!(returned, OpBuffers::Lent(Loan(loan)) if std::ptr::addr_eq(loan.as_ptr(), self.0.as_ptr()))
        {
            std::mem::forget(self);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// What the engine holds for a call: its memory, and the slot to report to.
pub(crate) struct Task {
    pub(super) ticket: usize,
    pub(super) held: OpBuffers,
    pub(super) stager: Option<Box<Stager>>,
    pub(super) delegate: Option<Box<Delegate>>,
    pub(super) is_hollow: bool,
    pub(super) _span: Option<Box<Span>>,
}

impl OpBuffers {
    #[inline]
    fn memory(&mut self) -> &mut dyn Memory {
        match self {
            Self::Owned(job) => &mut **job,
            // SAFETY: the lender is blocked until the loan is returned, and this is its only holder.
            Self::Lent(Loan(pointer)) => unsafe { pointer.as_mut() },
            Self::Withheld => unreachable!("only a call that has ended withholds its memory"),
        }
    }
}

impl Task {
    /// The memory for the caller, of a call that has ended.
    #[inline]
    pub(super) fn release(self) -> OpBuffers {
        match self.stager {
            Some(stager) if !stager.desk().cancel() => {
                stager.desk().adopt(self.held);
                OpBuffers::Withheld
            }
            _ => self.held,
        }
    }
}

impl Memory for Task {
    #[inline]
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        match &mut self.stager {
            Some(stager) => stager.view(input_at, output_at),
            None => self.held.memory().view(input_at, output_at),
        }
    }

    #[inline]
    fn next_stage(&mut self) -> Option<Call> {
        self.held.memory().next_stage()
    }

    fn deputy(&mut self) -> Option<&mut dyn Offload> {
        Some(self.delegate.as_deref_mut()?)
    }

    #[inline]
    fn is_hollow(&self) -> bool {
        self.is_hollow
    }

    #[inline]
    fn is_staged(&self) -> bool {
        self.stager.is_some()
    }

    #[inline]
    fn stage(&mut self, tiles: &dyn Tiles, done: usize) -> Result<Staged, String> {
        let Some(stager) = &mut self.stager else { return Ok(Staged::IN_REACH) };
        stager.stage((!self.is_hollow).then(|| self.held.memory()), tiles, done)
    }

    fn quiesce(&mut self) -> bool {
        self.delegate.iter().for_each(|delegate| delegate.abort());
        self.stager.as_ref().is_none_or(|stager| stager.desk().cancel())
    }
}

//! Makes futures yield in time, under any executor, even when every call is complete by its first poll.
//!
//! Each thread has a budget of one time slice. The time between two polls of [`Work`](crate::Work)s is charged to it,
//! and once the slice is spent, the next future wakes itself and returns `Pending`. The budget is refilled when that
//! same future is polled again, which shows that its executor has had a turn. Futures that are polled side by side,
//! as in `join_all`, therefore share one slice.
//!
//! A poll with a no-op waker, as `now_or_never` makes, never yields. There is no executor to yield to, and the caller
//! would take `Pending` to mean that the call has not ended.
//!
//! Tokio's own cooperative budget is not used. It defers the wake-up to tokio's scheduler, and so it hangs another
//! executor that runs inside a tokio task.

use std::cell::Cell;
use std::task::{Context, Poll};
use std::time::Duration;

use super::clock;

/// Tokio looks at its timers and sockets once in 61 polls, so this keeps them waiting for about 1.2 ms.
const SLICE_NS: u64 = 20_000;
/// A poll that overruns its slice is followed by one empty poll for each slice that it owes, up to this much. The limit
/// also bounds the cost of mistaking a task's sleep for work.
const MAX_DEBT_NS: u64 = 8 * SLICE_NS;
/// While polls follow each other this quickly, the clock is read only once in this many.
const QUICK_NS: u64 = 500;
const POLLS_PER_READING: u32 = 8;

#[derive(Clone, Copy)]
struct Budget {
    spent_ns: u64,
    /// When the time was last charged, unless a future has returned `Pending` since.
    charged_at: Option<u64>,
    /// Counts the refills.
    epoch: u32,
    is_unconstrained: bool,
}

thread_local! {
    static BUDGET: Cell<Budget> =
        const { Cell::new(Budget { spent_ns: 0, charged_at: None, epoch: 0, is_unconstrained: false }) };
    /// How many more polls may proceed without a look at the budget or the clock.
    static FREE_POLLS: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work` with no budget on this thread. A simulation needs this, because the budget goes by the real clock.
pub fn unconstrained<R>(work: impl FnOnce() -> R) -> R {
    let _restore = scopeguard::guard(BUDGET.get(), |budget| BUDGET.set(budget));
    BUDGET.set(Budget { spent_ns: 0, is_unconstrained: true, ..BUDGET.get() });
    work()
}

impl Budget {
    /// Charges the time since the last charge, and returns whether polls have been coming quickly.
    fn charge(&mut self) -> bool {
        if self.is_unconstrained {
            return false;
        }
        let now = clock::now_ns();
        let elapsed = self.charged_at.replace(now).map(|then| now.saturating_sub(then));
        self.spent_ns = (self.spent_ns + elapsed.unwrap_or(0)).min(MAX_DEBT_NS);
        elapsed.is_some_and(|elapsed| elapsed < QUICK_NS * u64::from(POLLS_PER_READING))
    }
}

/// One future's use of its thread's budget.
#[derive(Default)]
pub(crate) struct Coop {
    /// The epoch in which the future last yielded, until it is polled again.
    yielded_in: Option<u32>,
    /// How many polls in a row the future has given up to repay the thread's debt.
    empty_polls: u8,
}

impl Coop {
    /// Returns for how long the future may work, or else yields.
    ///
    /// The answer is zero for a future that has already yielded and finds the slice used by another. It may
    /// take a result that is ready, so it never starves.
    #[inline]
    pub fn poll_proceed(&mut self, context: &Context) -> Poll<Duration> {
        if let (Some(free_polls), None) = (FREE_POLLS.get().checked_sub(1), self.yielded_in) {
            FREE_POLLS.set(free_polls);
            return Poll::Ready(Duration::from_nanos(SLICE_NS.saturating_sub(BUDGET.get().spent_ns)));
        }
        self.consult_budget(context)
    }

    #[inline(never)]
    fn consult_budget(&mut self, context: &Context) -> Poll<Duration> {
        // The no-op wakers of `std` and of `futures` differ, but neither points to a task.
        if context.waker().data().is_null() {
            return Poll::Ready(Duration::from_nanos(SLICE_NS));
        }
        let mut budget = BUDGET.get();
        let is_quick = budget.charge();
        let yielded_in = self.yielded_in.take();
        let refills = yielded_in == Some(budget.epoch);
        if refills {
            (budget.spent_ns, budget.epoch) =
                (budget.spent_ns.saturating_sub(SLICE_NS), budget.epoch.wrapping_add(1));
        }
        BUDGET.set(budget);
        let left = SLICE_NS.saturating_sub(budget.spent_ns);
        FREE_POLLS.set(if is_quick && left > 0 { POLLS_PER_READING - 1 } else { 0 });
        // The futures that are polled beside this one can keep the debt at its limit, so repaying must end.
        let must_repay = refills && u64::from(self.empty_polls) < MAX_DEBT_NS / SLICE_NS;
        if left == 0 && (must_repay || yielded_in.is_none()) {
            self.empty_polls += 1;
            self.yield_now(context);
            return Poll::Pending;
        }
        self.empty_polls = 0;
        Poll::Ready(Duration::from_nanos(left))
    }

    /// Asks to be polled again after the executor's other tasks. The future must then return `Pending`.
    #[cold]
    pub fn yield_now(&mut self, context: &Context) {
        self.yielded_in = Some(pause());
        context.waker().wake_by_ref();
    }
}

/// A future that is dropped after yielding will never refill the budget, so that is done here.
impl Drop for Coop {
    #[inline]
    fn drop(&mut self) {
        if self.yielded_in.is_some() {
            BUDGET.set(Budget { spent_ns: 0, ..BUDGET.get() });
        }
    }
}

/// Stops charging time, because a future is about to return `Pending`. Returns the current epoch.
pub(crate) fn pause() -> u32 {
    let mut budget = BUDGET.get();
    budget.charge();
    BUDGET.set(Budget { charged_at: None, ..budget });
    FREE_POLLS.set(0);
    budget.epoch
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::threads::unparker;

    /// Sets what has been spent, and keeps the real clock out of the test.
    fn spend(spent_ns: u64) {
        BUDGET.set(Budget { spent_ns, is_unconstrained: true, ..BUDGET.get() });
    }

    fn poll(coop: &mut Coop) -> Poll<u64> {
        coop.poll_proceed(&Context::from_waker(&unparker())).map(|left| left.as_nanos() as u64)
    }

    #[test]
    fn an_overrun_is_repaid_by_one_yield_for_each_slice() {
        spend(3 * SLICE_NS + 1000);
        let mut coop = Coop::default();
        let polls = [(); 4].map(|()| poll(&mut coop));
        assert_eq!(polls, [Poll::Pending, Poll::Pending, Poll::Pending, Poll::Ready(SLICE_NS - 1000)]);
    }

    #[test]
    fn futures_that_are_polled_side_by_side_share_one_slice() {
        spend(SLICE_NS);
        let [mut first, mut second] = [(); 2].map(|()| Coop::default());
        assert_eq!([poll(&mut first), poll(&mut second)], [Poll::Pending; 2]);
        assert_eq!(poll(&mut first), Poll::Ready(SLICE_NS));
        spend(SLICE_NS);
        assert_eq!(poll(&mut second), Poll::Ready(0));
    }

    #[test]
    fn a_future_gets_its_turn_even_if_others_keep_the_thread_in_debt() {
        let mut coop = Coop::default();
        let polls = [(); 9].map(|()| {
            spend(MAX_DEBT_NS);
            poll(&mut coop)
        });
        assert_eq!((&polls[..8], polls[8]), (&[Poll::Pending; 8][..], Poll::Ready(0)));
    }

    #[test]
    fn dropping_a_future_that_has_yielded_refills_the_budget() {
        spend(MAX_DEBT_NS);
        assert_eq!(poll(&mut Coop::default()), Poll::Pending);
        assert_eq!(poll(&mut Coop::default()), Poll::Ready(SLICE_NS));
    }
}

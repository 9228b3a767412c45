//! Debug checks on what happens under a rank's lock. Release builds compile all of them away.
//!
//! Whoever holds the lock holds up every other caller of that rank, and through them their executors. So a
//! holder must not block, and must do only a bounded amount of work before it lets others in. Work is counted
//! rather than timed, so the check gives the same answer on a busy machine.

use std::cell::Cell;

/// The most work that one hold of the lock may do, in bytes moved. Copying as much takes about a millisecond.
pub const HOLD_BUDGET: usize = 8 << 20;

thread_local! {
    /// The work done since this thread took a rank's lock, or `None` while it holds none.
    static WORK: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Notes that this thread has taken a rank's lock.
#[inline]
pub fn enter() {
    if cfg!(debug_assertions) {
        WORK.set(Some(0));
    }
}

/// Notes that this thread is about to release the lock, and panics if the hold went over its budget.
#[inline]
pub fn leave() {
    if cfg!(debug_assertions) {
        let work = WORK.take().unwrap_or(0);
        assert!(
            work <= HOLD_BUDGET || std::thread::panicking(),
            "one hold of a rank's lock moved {work} bytes, and the budget is {HOLD_BUDGET}"
        );
    }
}

/// Counts bytes that are copied or reduced against the current hold, if there is one.
#[inline]
pub fn charge(bytes: usize) {
    if cfg!(debug_assertions) {
        WORK.set(WORK.get().map(|work| work + bytes));
    }
}

/// Panics if this thread holds a rank's lock. Call it before file I/O, a driver call or starting a thread.
#[inline]
#[track_caller]
pub fn assert_may_block(action: &str) {
    debug_assert!(WORK.get().is_none(), "{action} may block, and this thread holds a rank's lock");
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "the budget is")]
    fn a_hold_over_its_budget_panics() {
        enter();
        charge(HOLD_BUDGET);
        charge(1);
        leave();
    }

    #[test]
    #[should_panic(expected = "writing a file may block")]
    fn blocking_under_the_lock_panics() {
        enter();
        assert_may_block("writing a file");
    }
}

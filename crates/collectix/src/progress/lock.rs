//! A rank's lock.
//!
//! Wakers, destructors and log subscribers are other people's code, which may block or come straight back for the
//! lock. So they are [deferred](Deferred), and run whenever the lock is released. In debug builds each hold of the
//! lock is checked against [a budget of work](collectix_core::critical).

use std::ops::{Deref, DerefMut};
use std::task::Waker;

use collectix_core::critical;
use parking_lot::{Mutex, MutexGuard};

use super::state::State;

/// Something to do once the lock is released.
pub(super) enum Deferred {
    Wake(Waker),
    Run(Box<dyn FnOnce() + Send>),
}

pub(super) struct Guard<'a>(MutexGuard<'a, State>);

impl<'a> Guard<'a> {
    #[inline]
    pub fn lock(state: &'a Mutex<State>) -> Self {
        let guard = Self(state.lock());
        critical::enter();
        guard
    }

    /// Runs what has been deferred, and then `work`, without the lock.
    #[inline(never)]
    pub fn unlocked(&mut self, work: impl FnOnce()) {
        let deferred = std::mem::take(&mut self.deferred);
        critical::leave();
        MutexGuard::unlocked(&mut self.0, || {
            for deferred in deferred {
                match deferred {
                    Deferred::Wake(waker) => waker.wake(),
                    Deferred::Run(job) => job(),
                }
            }
            work();
        });
        critical::enter();
    }

    /// Ends this hold of the lock and begins another, so that a thread that is waiting for it gets its turn.
    #[inline]
    pub fn bump(&mut self) {
        if !self.deferred.is_empty() {
            return self.unlocked(|| ());
        }
        critical::leave();
        MutexGuard::bump(&mut self.0);
        critical::enter();
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.deferred.is_empty() {
            self.unlocked(|| ());
        }
        critical::leave();
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

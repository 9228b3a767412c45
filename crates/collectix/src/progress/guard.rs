//! A rank's lock. Wakers are an executor's code, which may come straight back for the lock, so they are
//! put aside and woken whenever it is let go.

use std::ops::{Deref, DerefMut};
use std::task::Waker;

use parking_lot::MutexGuard;

use super::state::State;

pub(super) struct Guard<'a>(pub MutexGuard<'a, State>);

impl Guard<'_> {
    /// Runs `work` without the lock.
    pub fn unlocked(&mut self, work: impl FnOnce()) {
        let wakers = std::mem::take(&mut self.wakers);
        MutexGuard::unlocked(&mut self.0, || {
            wakers.into_iter().for_each(Waker::wake);
            work();
        });
    }

    /// Lets in whoever is waiting for the lock, or to be woken.
    #[inline]
    pub fn bump(&mut self) {
        if self.wakers.is_empty() { MutexGuard::bump(&mut self.0) } else { self.unlocked(|| ()) }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.wakers.is_empty() {
            self.unlocked(|| ());
        }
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

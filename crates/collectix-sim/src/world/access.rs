//! How a rank's runtime, links and wakers find their world.
//!
//! They must be `Send`, but a world belongs to one thread at a time. So they carry only the id of their run, and do
//! nothing on a thread that is not running it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Wake, Waker};

use super::World;
use crate::Error;

thread_local! {
    static WORLD: RefCell<Option<Box<World>>> = const { RefCell::new(None) };
}

/// Visits this thread's world, if it has one.
#[inline]
pub fn with<R>(visit: impl FnOnce(&mut World) -> R) -> Option<R> {
    WORLD.try_with(|world| world.borrow_mut().as_deref_mut().map(visit)).ok().flatten()
}

/// Makes `world` this thread's, and returns the one that was.
pub fn swap(world: Option<Box<World>>) -> Option<Box<World>> {
    WORLD.replace(world)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RunId(u32);

impl RunId {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// Visits this run's world, if it is this thread's.
    #[inline]
    pub fn with<R>(self, visit: impl FnOnce(&mut World) -> R) -> Option<R> {
        with(|world| (world.run == self).then(|| visit(world))).flatten()
    }

    /// A waker that has a rank's program polled.
    pub fn waker(self, rank: usize) -> Waker {
        Arc::new(ProgramWaker(self, rank)).into()
    }
}

struct ProgramWaker(RunId, usize);

impl Wake for ProgramWaker {
    fn wake(self: Arc<Self>) {
        self.0.with(|world| world.wake(self.1));
    }
}

/// Installs a world as this thread's, and removes it when dropped.
pub struct WorldGuard {
    pub(super) run: RunId,
    pub(super) is_over: Arc<AtomicBool>,
}

impl WorldGuard {
    pub fn begin(world: World) -> Result<Self, Error> {
        if with(|_| ()).is_some() {
            return Err(Error::settings("a simulation cannot run within another"));
        }
        let run = world.run;
        WORLD.set(Some(Box::new(world)));
        Ok(Self { run, is_over: Arc::default() })
    }

    /// Removes the world from the thread. Only the first call returns it.
    pub fn end(&mut self) -> Option<Box<World>> {
        if self.is_over.swap(true, Relaxed) { None } else { WORLD.take() }
    }
}

impl Drop for WorldGuard {
    fn drop(&mut self) {
        self.end();
    }
}

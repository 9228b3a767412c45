//! How a rank's host, links and wakers find their world.
//!
//! They must be `Send`, and the world is one thread's. So they carry only the name of their run, and do
//! nothing where that run is not the thread's.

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Run(u32);

impl Run {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// Visits this run's world, if it is this thread's.
    #[inline]
    pub fn with<R>(self, visit: impl FnOnce(&mut World) -> R) -> Option<R> {
        with(|world| (world.run == self).then(|| visit(world))).flatten()
    }

    /// What has a rank's program polled.
    pub fn waker(self, rank: usize) -> Waker {
        Arc::new(ProgramWaker(self, rank)).into()
    }
}

struct ProgramWaker(Run, usize);

impl Wake for ProgramWaker {
    fn wake(self: Arc<Self>) {
        self.0.with(|world| world.wake(self.1));
    }
}

/// A world's hold on its thread.
pub struct Tenancy {
    pub(super) run: Run,
    pub(super) is_over: Arc<AtomicBool>,
}

impl Tenancy {
    pub fn begin(world: World) -> Result<Self, Error> {
        if with(|_| ()).is_some() {
            return Err(Error::settings("a simulation cannot run within another"));
        }
        let run = world.run;
        WORLD.set(Some(Box::new(world)));
        Ok(Self { run, is_over: Arc::default() })
    }

    /// Gives the world up, the first time.
    pub fn end(&mut self) -> Option<Box<World>> {
        if self.is_over.swap(true, Relaxed) { None } else { WORLD.take() }
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.end();
    }
}

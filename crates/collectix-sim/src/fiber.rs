//! Polls a rank's program on a stack of its own, so that it can block without blocking the thread.
//!
//! A program holds a stack only while it is being polled or is blocked. Ranks that only await share one.

#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

/// What a main thread gets on Linux. Only the pages that are touched cost memory.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// Suspends the fiber that is running.
    static YIELDER: Cell<Option<NonNull<Yielder<(), ()>>>> = const { Cell::new(None) };
    /// Set while a fiber whose simulation has ended is resumed only to unwind.
    static IS_UNWINDING: Cell<bool> = const { Cell::new(false) };
}

pub type Task<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A rank's program, while it is not running.
pub enum Program<'a, T> {
    Awaiting(Task<'a, T>),
    Blocked(Fiber<'a, T>),
    Returned(T),
    Panicked(Box<dyn Any + Send>),
}

/// A poll that has blocked. Dropping it unwinds it, so the call that it waits for must have ended by then. It
/// must be dropped, because it may have lent what it borrows to scoped threads.
pub struct Fiber<'a, T>(Option<Box<Polling<'a, T>>>);

type Polling<'a, T> = Coroutine<(), (), Program<'a, T>, DefaultStack>;

#[derive(Default)]
pub struct Stacks(Vec<DefaultStack>);

impl<'a, T: 'a> Program<'a, T> {
    /// Runs the program until it awaits, blocks or ends.
    pub fn advance(self, waker: Waker, stacks: &mut Stacks) -> io::Result<Self> {
        let mut coroutine = match self {
            Self::Awaiting(task) => {
                let stack = stacks.0.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok)?;
                let body = move |yielder: &Yielder<(), ()>, ()| poll(task, &waker, yielder);
                // SAFETY: the coroutine's type has the lifetime of all that it borrows, and it is never leaked.
                Box::new(unsafe { Coroutine::with_stack_unchecked(stack, body) })
            }
            Self::Blocked(mut fiber) => fiber.0.take().expect("only resuming or dropping empties a fiber"),
            ended => return Ok(ended),
        };
        Ok(match coroutine.resume(()) {
            CoroutineResult::Yield(()) => Self::Blocked(Fiber(Some(coroutine))),
            CoroutineResult::Return(program) => {
                stacks.0.push(coroutine.into_stack());
                program
            }
        })
    }
}

fn poll<'a, T>(mut task: Task<'a, T>, waker: &Waker, yielder: &Yielder<(), ()>) -> Program<'a, T> {
    YIELDER.set(Some(yielder.into()));
    let polled =
        catch_unwind(AssertUnwindSafe(move || match task.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(result) => Program::Returned(result),
            Poll::Pending => Program::Awaiting(task),
        }));
    YIELDER.set(None);
    polled.unwrap_or_else(Program::Panicked)
}

/// A dropped coroutine would unwind from where it is suspended. That is inside a blocking call, where the engine
/// still borrows the caller's memory. So the coroutine is resumed instead, and unwinds at the first safe point.
impl<T> Drop for Fiber<'_, T> {
    fn drop(&mut self) {
        let Some(mut coroutine) = self.0.take() else { return };
        if cfg!(panic = "abort") {
            panic!(
                "the simulation has ended with a rank in a blocking call, which needs `panic = \"unwind\"`"
            );
        }
        IS_UNWINDING.set(true);
        let ended = coroutine.resume(());
        IS_UNWINDING.set(false);
        drop(ended);
    }
}

/// Whether the caller is a rank's program.
pub fn is_inside() -> bool {
    YIELDER.get().is_some()
}

/// Gives the thread back to the simulator until the program is next advanced.
pub fn block() {
    let yielder = YIELDER.take().expect("a simulated rank blocks only in its own program");
    if !IS_UNWINDING.get() {
        // SAFETY: it is set only while its coroutine runs, and this is that coroutine.
        unsafe { yielder.as_ref() }.suspend(());
    }
    YIELDER.set(Some(yielder));
}

/// Unwinds the program if its run is over.
pub fn unwind_if_run_ended() {
    if IS_UNWINDING.get() && is_inside() && !std::thread::panicking() {
        resume_unwind(Box::new("the simulation is over"));
    }
}

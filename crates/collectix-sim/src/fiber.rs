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
    /// The way out of the fiber that is running.
    static EXIT: Cell<Option<NonNull<Yielder<(), ()>>>> = const { Cell::new(None) };
    /// That fiber's run is over, and it has been resumed only to unwind.
    static IS_DOOMED: Cell<bool> = const { Cell::new(false) };
}

pub type Task<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A rank's program, between two stretches of running.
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
    /// Runs it until it awaits, blocks or ends.
    pub fn advance(self, waker: Waker, stacks: &mut Stacks) -> io::Result<Self> {
        let mut coroutine = match self {
            Self::Awaiting(task) => {
                let stack = stacks.0.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok)?;
                let body = move |exit: &Yielder<(), ()>, ()| poll(task, &waker, exit);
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

fn poll<'a, T>(mut task: Task<'a, T>, waker: &Waker, exit: &Yielder<(), ()>) -> Program<'a, T> {
    EXIT.set(Some(exit.into()));
    let polled =
        catch_unwind(AssertUnwindSafe(move || match task.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(result) => Program::Returned(result),
            Poll::Pending => Program::Awaiting(task),
        }));
    EXIT.set(None);
    polled.unwrap_or_else(Program::Panicked)
}

/// The coroutine's own way of unwinding starts where it is suspended, which is while a blocking call has
/// the caller's memory on loan. So it is resumed instead, and unwinds at the first safe point.
impl<T> Drop for Fiber<'_, T> {
    fn drop(&mut self) {
        let Some(mut coroutine) = self.0.take() else { return };
        if cfg!(panic = "abort") {
            panic!(
                "the simulation has ended with a rank in a blocking call, which needs `panic = \"unwind\"`"
            );
        }
        IS_DOOMED.set(true);
        let ended = coroutine.resume(());
        IS_DOOMED.set(false);
        drop(ended);
    }
}

/// Whether the caller is a rank's program.
pub fn is_inside() -> bool {
    EXIT.get().is_some()
}

/// Hands the thread back until the program is next advanced.
pub fn block() {
    let exit = EXIT.take().expect("a simulated rank blocks only in its own program");
    if !IS_DOOMED.get() {
        // SAFETY: it is set only while its coroutine runs, and this is that coroutine.
        unsafe { exit.as_ref() }.suspend(());
    }
    EXIT.set(Some(exit));
}

/// Unwinds the program if its run is over.
pub fn leave_if_doomed() {
    if IS_DOOMED.get() && is_inside() && !std::thread::panicking() {
        resume_unwind(Box::new("the simulation is over"));
    }
}

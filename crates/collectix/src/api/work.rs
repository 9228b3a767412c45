//! The handle on anything that takes time.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use collectix_core::engine::Success;
use parking_lot::{Condvar, Mutex};

use crate::device::{DeviceError, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::LastCopy;
use crate::progress::{OpBuffers, Outcome, OwnedBuffers, Rank};

/// A call that is running. Await it under any executor, or [`wait`](Self::wait) for it with none.
///
/// The call began when it was made, and advances whether or not anybody looks at it. Dropping or
/// forgetting its `Work` is safe and cancels nothing, because the peers still need the call; only the
/// result is lost. So a `Work` may also be raced against a timer or another future.
///
/// ```
/// use std::time::Duration;
/// use collectix::ReduceOp;
///
/// let groups = collectix::local(2)?;
/// let early = groups[0].all_reduce(vec![1, 2], ReduceOp::Sum);
/// assert!(!early.wait_timeout(Duration::from_millis(10)));
///
/// let late = groups[1].all_reduce(vec![10, 20], ReduceOp::Sum);
/// assert_eq!(early.wait()?, [11, 22]);
/// assert_eq!(futures::executor::block_on(late)?, [11, 22]);
/// # Ok::<(), collectix::Error>(())
/// ```
#[must_use = "the call runs regardless, but its result and its errors are in the `Work`"]
pub struct Work<T> {
    /// Taken when the result is.
    state: Option<State<T>>,
}

enum State<T> {
    Ready(Result<T>),
    Running {
        rank: Arc<Rank>,
        ticket: usize,
        last_copy: Option<LastCopy>,
        conclude: Box<dyn FnOnce(Outcome) -> Result<T> + Send>,
    },
    Other(Box<dyn Pending<T>>),
}

/// Something that takes time and is not a single call of the engine.
pub(crate) trait Pending<T>: Send {
    fn is_completed(&self) -> bool;
    /// Returns whether it has completed within the budget, which is reduced by the time spent.
    fn wait_within(&self, budget: &mut Duration) -> bool;
    /// A copy of the error, if it has failed.
    fn error(&self) -> Option<Error>;
    fn poll(&mut self, context: &mut Context) -> Poll<Result<T>>;
}

impl<T> Work<T> {
    /// Blocks until the call has ended. The calling thread does the work meanwhile.
    pub fn wait(mut self) -> Result<T> {
        self.wait_within(&mut { Duration::MAX });
        match Pin::new(&mut self).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result,
            Poll::Pending => unreachable!("a wait with no deadline ends with the call"),
        }
    }

    /// Blocks until the call has ended or `timeout` has passed, and returns whether it has ended, in
    /// success or failure. If not, it goes on, and the group is unharmed.
    #[must_use]
    pub fn wait_timeout(&self, mut timeout: Duration) -> bool {
        self.wait_within(&mut timeout)
    }

    /// Whether the call has ended, in success or failure, so that waiting would not block.
    pub fn is_completed(&self) -> bool {
        match &self.state {
            Some(State::Running { rank, ticket, .. }) => rank.check_process().is_err() || rank.check(*ticket),
            Some(State::Other(pending)) => pending.is_completed(),
            Some(State::Ready(_)) | None => true,
        }
    }

    /// Makes what is queued on `stream` from now on wait for the result, or returns the call's error.
    ///
    /// The host blocks until the network's part is over and the last copy to the device is queued, but
    /// not for that copy. For a batch, or buffers that are not all on one device, it may block until the
    /// call has ended.
    pub fn wait_on(&self, stream: &Stream) -> Result<()> {
        if let Some(State::Running { rank, last_copy: Some(last_copy), .. }) = &self.state {
            rank.check_process()?;
            if let Some(event) = last_copy.wait() {
                let failed = |error: DeviceError| {
                    Error::new(ErrorKind::Device, error.to_string()).blaming(vec![rank.id()])
                };
                stream.wait(&event).map_err(failed)?;
                return self.error().map_or(Ok(()), Err);
            }
        }
        self.wait_within(&mut { Duration::MAX });
        self.error().map_or(Ok(()), Err)
    }

    pub(crate) fn error(&self) -> Option<Error> {
        match self.state.as_ref()? {
            State::Running { rank, ticket, .. } => rank.check_process().err().or_else(|| rank.error(*ticket)),
            State::Other(pending) => pending.error(),
            State::Ready(result) => result.as_ref().err().map(Error::duplicate),
        }
    }

    pub(crate) fn wait_within(&self, budget: &mut Duration) -> bool {
        match &self.state {
            Some(State::Running { rank, ticket, .. }) => {
                let has_ended = rank.check_process().is_err() || rank.wait(*ticket, budget);
                rank.runtime().resume();
                has_ended
            }
            Some(State::Other(pending)) => pending.wait_within(budget),
            Some(State::Ready(_)) | None => true,
        }
    }

    pub(crate) fn ready(result: Result<T>) -> Self {
        Self { state: Some(State::Ready(result)) }
    }

    pub(crate) fn pending(pending: impl Pending<T> + 'static) -> Self {
        Self { state: Some(State::Other(Box::new(pending))) }
    }

    /// Gives `memory` to `submit`, which returns its ticket. When the call has ended, `conclude` makes
    /// the result, on the thread that asks for it.
    #[inline]
    pub(crate) fn running<M, F>(
        rank: &Arc<Rank>,
        last_copy: Option<LastCopy>,
        memory: M,
        conclude: F,
        submit: impl FnOnce(OpBuffers) -> usize,
    ) -> Self
    where
        M: OwnedBuffers,
        F: FnOnce(M, Result<Success>) -> Result<T> + Send + 'static,
    {
        let ticket = submit(OpBuffers::Owned(Box::new(memory)));
        let conclude = Box::new(move |(buffers, result): Outcome| {
            let OpBuffers::Owned(buffers) = buffers else {
                return Err(result.expect_err("only a failed call keeps its memory"));
            };
            conclude(*(buffers as Box<dyn Any>).downcast().expect("a ticket yields what was put in"), result)
        });
        Self { state: Some(State::Running { rank: Arc::clone(rank), ticket, last_copy, conclude }) }
    }
}

impl<T> Future for Work<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let result = match self.state.as_mut().expect("a `Work` is not polled after it has completed") {
            State::Running { rank, ticket, .. } => {
                rank.check_process()?;
                let outcome = ready!(rank.poll(*ticket, context));
                // The ticket is spent even if the user's code panics in the conclusion.
                let Some(State::Running { conclude, .. }) = self.state.take() else { unreachable!() };
                conclude(outcome)
            }
            State::Other(pending) => ready!(pending.poll(context)),
            State::Ready(_) => match self.state.take() {
                Some(State::Ready(result)) => result,
                _ => unreachable!(),
            },
        };
        self.state = None;
        Poll::Ready(result)
    }
}

/// The result is only ever moved, never pinned.
impl<T> Unpin for Work<T> {}

impl<T> Drop for Work<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(State::Running { rank, ticket, .. }) = &self.state
            && rank.check_process().is_ok()
        {
            rank.abandon(*ticket);
        }
    }
}

impl<T> fmt::Debug for Work<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").finish_non_exhaustive()
    }
}

impl Work<()> {
    /// Ends when all have, with the first error.
    pub(crate) fn all(works: Vec<Self>) -> Self {
        if works.is_empty() { Self::ready(Ok(())) } else { Self::pending(works) }
    }
}

impl Pending<()> for Vec<Work<()>> {
    fn is_completed(&self) -> bool {
        self.iter().all(Work::is_completed)
    }

    fn wait_within(&self, budget: &mut Duration) -> bool {
        self.iter().all(|work| work.wait_within(budget))
    }

    fn error(&self) -> Option<Error> {
        self.iter().find_map(Work::error)
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<()>> {
        while let Some(work) = self.last_mut() {
            ready!(Pin::new(work).poll(context))?;
            self.pop();
        }
        Poll::Ready(Ok(()))
    }
}

/// Completes a [`Work`] from another thread. If it is dropped first, the work fails.
pub(crate) struct Promise<T>(Option<Arc<Handover<T>>>);

struct Handover<T> {
    cell: Mutex<(Option<Result<T>>, Option<Waker>)>,
    filled: Condvar,
}

impl<T: Send + 'static> Promise<T> {
    pub fn new() -> (Self, Work<T>) {
        let handover = Arc::new(Handover { cell: Mutex::new((None, None)), filled: Condvar::new() });
        (Self(Some(Arc::clone(&handover))), Work::pending(handover))
    }
}

impl<T> Promise<T> {
    pub fn keep(&mut self, result: Result<T>) {
        let Some(handover) = self.0.take() else { return };
        let (_, waker) = std::mem::replace(&mut *handover.cell.lock(), (Some(result), None));
        handover.filled.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.keep(Err(Error::new(ErrorKind::Panic, "a background task of this rank panicked")));
    }
}

impl<T: Send> Pending<T> for Arc<Handover<T>> {
    fn is_completed(&self) -> bool {
        self.cell.lock().0.is_some()
    }

    fn wait_within(&self, budget: &mut Duration) -> bool {
        let mut cell = self.cell.lock();
        match Instant::now().checked_add(*budget) {
            Some(deadline) => {
                self.filled.wait_while_until(&mut cell, |cell| cell.0.is_none(), deadline);
                *budget = deadline.saturating_duration_since(Instant::now());
            }
            None => self.filled.wait_while(&mut cell, |cell| cell.0.is_none()),
        }
        cell.0.is_some()
    }

    fn error(&self) -> Option<Error> {
        self.cell.lock().0.as_ref()?.as_ref().err().map(Error::duplicate)
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<T>> {
        let (result, waker) = &mut *self.cell.lock();
        *waker = Some(context.waker().clone());
        result.take().map_or(Poll::Pending, Poll::Ready)
    }
}

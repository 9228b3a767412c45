//! The handle on anything that takes time.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use collectix_core::engine::Success;

use crate::device::{DeviceError, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::DeviceEnd;
use crate::progress::{OpBuffers, Outcome, OwnedBuffers, Polled, Rank};
use crate::runtime::budget::{self, Coop};
use crate::telemetry::RecordedCall;

/// A call that is running. Await it under any executor, or [`wait`](Self::wait) for it with none.
///
/// The call began when it was made, and advances whether or not anybody looks at it. Dropping or
/// forgetting its `Work` is safe and cancels nothing, because the peers still need the call; only the
/// result is lost. To race a call against a timer or another future, race `&mut work`, and keep the `Work`.
/// Only a send or a receive can be [cancelled](Self::cancel).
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
///
/// # Sharing an executor
///
/// Awaiting a `Work` does not starve other tasks. A call of 4 MiB or more runs on a background thread, which wakes the
/// future when the call has ended. A shorter one runs in the future's own polls, which yield about every 20 µs.
///
/// A loop of calls that are complete at once yields just as often. So, as with tokio's own futures, a single poll may
/// return `Pending` although the call has ended. It never does after [`is_completed`](Self::is_completed) or
/// [`wait_timeout`](Self::wait_timeout) has returned `true`, nor to `now_or_never`.
#[must_use = "the call runs regardless, but its result and its errors are in the `Work`"]
pub struct Work<T> {
    /// Taken when the result is.
    state: Option<State<T>>,
    coop: Coop,
    /// The user has been told that the call has ended, so a poll must not yield.
    is_known_complete: Cell<bool>,
    /// Present if the job is being recorded.
    recorded: Option<Box<RecordedCall>>,
}

enum State<T> {
    Ready(Result<T>),
    Running {
        rank: Arc<Rank>,
        ticket: usize,
        end: Option<DeviceEnd>,
        conclude: Box<dyn FnOnce(Outcome) -> Result<T> + Send>,
    },
    Composite(Box<dyn Composite<T>>),
}

/// A work that is not a single call of the engine. Its methods are those of [`Work`].
pub(crate) trait Composite<T>: Send {
    fn is_completed(&self) -> bool;

    fn wait_within(&self, timeout: &mut Duration) -> bool;

    fn error(&self) -> Option<Error>;

    fn cancel(&self) {}

    /// Must be ready once `is_completed` or `wait_within` has returned `true`.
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
        self.is_known_complete.set(match &self.state {
            Some(State::Running { rank, ticket, .. }) => rank.check_process().is_err() || rank.check(*ticket),
            Some(State::Composite(composite)) => composite.is_completed(),
            Some(State::Ready(_)) | None => true,
        });
        self.is_known_complete.get()
    }

    /// Cancels a send or a receive that has not been matched, or those of a batch. It does nothing to any other call.
    ///
    /// This does not wait, and the `Work` then tells the outcome. Either it fails with [`ErrorKind::Cancelled`] and
    /// [gives its buffer back](Error::take_buffer), and the other end will never see it. Or it had been matched, and ends as
    /// usual. A send learns which from its receiver's rank, whose program need not be in any call.
    ///
    /// ```
    /// let groups = collectix::local(2)?;
    /// let unwanted = groups[0].send(vec![1], 1, 7);
    /// unwanted.cancel();
    /// assert_eq!(unwanted.wait().unwrap_err().kind(), collectix::ErrorKind::Cancelled);
    ///
    /// let sent = groups[0].send(vec![2], 1, 7);
    /// assert_eq!(groups[1].recv(vec![0], 0, 7).wait()?, [2]);
    /// # sent.wait()?;
    /// # Ok::<(), collectix::Error>(())
    /// ```
    pub fn cancel(&self) {
        match &self.state {
            Some(State::Running { rank, ticket, .. }) if rank.check_process().is_ok() => rank.cancel(*ticket),
            Some(State::Composite(composite)) => composite.cancel(),
            _ => {}
        }
    }

    /// Makes what is queued on `stream` from now on wait for the result, or returns the call's error.
    ///
    /// The host blocks only until the last of the call's device work is queued:
    ///
    /// - A collective that [RCCL or NCCL](crate::Vendor) runs is queued when it is made, so the host waits neither for
    ///   the device nor for the other ranks. Nor does it under `COLLECTIX_STREAM_WAIT=1`.
    /// - Otherwise that is the last copy to the device, which is queued when the network's part is over.
    /// - For a batch, or buffers that are not all on one device, it may block until the call has ended.
    ///
    /// So a call can still fail after this has returned, and `stream` then goes on with whatever the output holds. Only
    /// awaiting this `Work` or a later collective of its group shows that the result was right.
    pub fn wait_on(&self, stream: &Stream) -> Result<()> {
        if let Some(State::Running { rank, end: Some(end), .. }) = &self.state {
            rank.check_process()?;
            end.wait(Duration::MAX);
            let failed = |error: DeviceError| match error.is_capture() {
                true => Error::invalid("wait_on", error),
                false => Error::new(ErrorKind::Device, error.to_string()).blaming(vec![rank.id()]),
            };
            if end.hold(stream).map_err(failed)? {
                return self.error().map_or(Ok(()), Err);
            }
        }
        self.wait_within(&mut { Duration::MAX });
        self.error().map_or(Ok(()), Err)
    }

    /// The two halves of [`wait_on`](Self::wait_on), for a binding that must not block for long.
    #[doc(hidden)]
    pub fn device_end(&self) -> Option<DeviceEnd> {
        if let Some(State::Running { end, .. }) = &self.state { end.clone() } else { None }
    }

    /// A copy of the error, without the buffer, if the call has failed.
    pub(crate) fn error(&self) -> Option<Error> {
        match self.state.as_ref()? {
            State::Running { rank, ticket, .. } => rank.check_process().err().or_else(|| rank.error(*ticket)),
            State::Composite(composite) => composite.error(),
            State::Ready(result) => result.as_ref().err().map(Error::duplicate),
        }
    }

    /// As [`wait_timeout`](Self::wait_timeout), and takes the time spent off `timeout`.
    pub(crate) fn wait_within(&self, timeout: &mut Duration) -> bool {
        self.recorded.iter().for_each(|call| call.note_wait());
        self.is_known_complete.set(match &self.state {
            Some(State::Running { rank, ticket, .. }) => {
                let has_ended = rank.check_process().is_err() || rank.wait(*ticket, timeout);
                rank.runtime().resume();
                has_ended
            }
            Some(State::Composite(composite)) => composite.wait_within(timeout),
            Some(State::Ready(_)) | None => true,
        });
        self.is_known_complete.get()
    }

    #[inline]
    fn new(state: State<T>) -> Self {
        Self {
            state: Some(state),
            coop: Coop::default(),
            is_known_complete: Cell::new(false),
            recorded: None,
        }
    }

    #[inline]
    pub(crate) fn recorded_as(mut self, recorded: Option<Box<RecordedCall>>) -> Self {
        self.recorded = recorded;
        self
    }

    /// Leaves it to a binding to say when its program waits, because its own threads wait too.
    #[doc(hidden)]
    pub fn take_recorded(&mut self) -> Option<Box<RecordedCall>> {
        self.recorded.take()
    }

    #[inline]
    pub(crate) fn ready(result: Result<T>) -> Self {
        Self::new(State::Ready(result))
    }

    pub(crate) fn composite(composite: impl Composite<T> + 'static) -> Self {
        Self::new(State::Composite(Box::new(composite)))
    }

    /// Gives `buffers` to `submit`, which returns the call's ticket. When the call has ended, `conclude` makes
    /// the result on the thread that asks for it, so it must be quick.
    #[inline]
    pub(crate) fn running<B: OwnedBuffers>(
        rank: &Arc<Rank>,
        end: Option<DeviceEnd>,
        buffers: B,
        conclude: impl FnOnce(B, Result<Success>) -> Result<T> + Send + 'static,
        submit: impl FnOnce(OpBuffers) -> usize,
    ) -> Self {
        let ticket = submit(OpBuffers::Owned(Box::new(buffers)));
        let conclude = Box::new(move |(buffers, result): Outcome| {
            let OpBuffers::Owned(buffers) = buffers else {
                return Err(result.expect_err("only a failed call withholds its buffers"));
            };
            conclude(*(buffers as Box<dyn Any>).downcast().expect("a ticket yields what was put in"), result)
        });
        Self::new(State::Running { rank: Arc::clone(rank), ticket, end, conclude })
    }
}

impl<T> Future for Work<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.recorded.iter().for_each(|call| call.note_wait());
        let allowance = if self.is_known_complete.get() {
            Duration::ZERO
        } else {
            ready!(self.coop.poll_proceed(context))
        };
        let outcome = match self.state.as_mut().expect("a `Work` is not polled after it has completed") {
            State::Ready(_) => None,
            State::Running { rank, ticket, .. } => {
                rank.check_process()?;
                match rank.poll(*ticket, allowance, context.waker()) {
                    Polled::Done(outcome) => Some(outcome),
                    Polled::Yield => {
                        self.coop.yield_now(context);
                        return Poll::Pending;
                    }
                    Polled::Sleep => {
                        budget::pause();
                        return Poll::Pending;
                    }
                }
            }
            State::Composite(composite) => {
                let poll = composite.poll(context);
                if poll.is_ready() {
                    self.state = None
                } else {
                    _ = budget::pause()
                }
                return poll;
            }
        };
        self.recorded.iter().for_each(|call| call.note_end());
        // The state is taken first, so that the ticket is spent even if the user's code panics in the conclusion.
        Poll::Ready(match (self.state.take(), outcome) {
            (Some(State::Ready(result)), _) => result,
            (Some(State::Running { conclude, .. }), Some(outcome)) => conclude(outcome),
            _ => unreachable!("the other states have returned"),
        })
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

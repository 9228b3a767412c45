//! Works that are made of other works, or that another thread completes.

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;

use super::work::{Composite, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::fork;
use crate::progress::Rank;
use crate::runtime::{threads, worker};

/// Several works that run at once. Each result goes to `fold` in order, and `finish` makes the whole's result.
struct Join<T, A, R> {
    works: VecDeque<Work<T>>,
    /// Taken when the last work has ended.
    folded: Option<A>,
    fold: fn(&mut A, Result<T>),
    finish: fn(A) -> Result<R>,
}

impl<R: 'static> Work<R> {
    /// Ends when all of `works` have. See [`Join`].
    pub(crate) fn join<T: Send + 'static, A: Default + Send + 'static>(
        works: Vec<Work<T>>,
        fold: fn(&mut A, Result<T>),
        finish: fn(A) -> Result<R>,
    ) -> Self {
        Self::composite(Join { works: works.into(), folded: Some(A::default()), fold, finish })
    }
}

impl<T: Send, A: Send, R> Composite<R> for Join<T, A, R> {
    fn is_completed(&self) -> bool {
        self.works.iter().all(Work::is_completed)
    }

    fn wait_within(&self, timeout: &mut Duration) -> bool {
        self.works.iter().all(|work| work.wait_within(timeout))
    }

    fn error(&self) -> Option<Error> {
        self.works.iter().find_map(Work::error)
    }

    fn cancel(&self) {
        self.works.iter().for_each(Work::cancel);
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<R>> {
        while let (Some(work), Some(folded)) = (self.works.front_mut(), &mut self.folded) {
            (self.fold)(folded, ready!(Pin::new(work).poll(context)));
            self.works.pop_front();
        }
        Poll::Ready((self.finish)(self.folded.take().expect("a work is not polled after it has completed")))
    }
}

/// What another thread sends to complete a work. A panic is passed on to whoever takes the result.
type Completion<T> = std::thread::Result<Result<T>>;

impl<T: Send + 'static> Work<T> {
    /// A work that ends with what is sent for it. If the sender is dropped first, the work fails.
    pub(super) fn oneshot() -> (oneshot::Sender<Completion<T>>, Self) {
        let (sender, receiver) = oneshot::channel();
        let (receiver, generation) = (RefCell::new(receiver), fork::generation());
        (sender, Self::composite(Oneshot { receiver, received: RefCell::new(None), generation }))
    }

    /// A work that ends with what `job` returns, and the function that runs the job on another thread. If nobody
    /// wants the result any more, it is dropped there.
    pub(super) fn of_job(
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> (Self, Box<dyn FnOnce() + Send>) {
        let (sender, work) = Self::oneshot();
        (work, Box::new(|| _ = sender.send(catch_unwind(AssertUnwindSafe(job)))))
    }
}

struct Oneshot<T: Send + 'static> {
    receiver: RefCell<oneshot::Receiver<Completion<T>>>,
    /// What has been taken out of the channel, and not yet out of the work.
    received: RefCell<Option<Completion<T>>>,
    /// Tells a forked child, which lacks the completing thread, from the process that has it.
    generation: usize,
}

impl<T: Send> Oneshot<T> {
    /// Returns whether the completion is here. If not, and there is a context, that is woken when it comes.
    fn receive(&self, context: Option<&mut Context>) -> bool {
        let (mut receiver, mut received) = (self.receiver.borrow_mut(), self.received.borrow_mut());
        if received.is_none() && self.generation != fork::generation() {
            let why = "this process was forked while the call was running, and cannot wait for it";
            *received = Some(Ok(Err(Error::new(ErrorKind::Forked, why))));
        } else if received.is_none() {
            let completion = match context.map(|context| receiver.poll_unpin(context)) {
                Some(Poll::Ready(completion)) => Some(completion),
                Some(Poll::Pending) => None,
                None => receiver.try_recv().transpose(),
            };
            let dropped =
                |_| Ok(Err(Error::new(ErrorKind::Panic, "a background task of this rank panicked")));
            *received = completion.map(|completion| completion.unwrap_or_else(dropped));
        }
        received.is_some()
    }
}

impl<T: Send> Composite<T> for Oneshot<T> {
    fn is_completed(&self) -> bool {
        self.receive(None)
    }

    fn wait_within(&self, timeout: &mut Duration) -> bool {
        let (allowed, started, unparker) = (*timeout, Instant::now(), threads::unparker());
        while !self.receive(Some(&mut Context::from_waker(&unparker))) && !timeout.is_zero() {
            std::thread::park_timeout(*timeout);
            *timeout = allowed.saturating_sub(started.elapsed());
        }
        self.is_completed()
    }

    fn error(&self) -> Option<Error> {
        self.received.borrow().as_ref()?.as_ref().ok()?.as_ref().err().map(Error::duplicate)
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<T>> {
        self.receive(Some(context));
        self.received.take().map_or(Poll::Pending, |completion| {
            Poll::Ready(completion.unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}

/// A result that nobody took may be large, so it is dropped on the worker.
impl<T: Send> Drop for Oneshot<T> {
    fn drop(&mut self) {
        let unwanted = self.received.take().or_else(|| self.receiver.get_mut().try_recv().ok()?);
        unwanted.into_iter().for_each(worker::dispose);
    }
}

/// A work that ends with what `job` returns on a rank's worker.
pub(super) fn on_worker<T: Send + 'static>(
    rank: &Rank,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Work<T> {
    let (work, run) = Work::of_job(job);
    rank.runtime().spawn_blocking(run);
    work
}

/// A work, and then the work that is made from its result.
struct Chain<A, T>(RefCell<Phase<A, T>>);

enum Phase<A, T> {
    First(Work<A>, Box<dyn FnOnce(A) -> Work<T> + Send>),
    Second(Work<T>),
}

impl<A: Send + 'static> Work<A> {
    /// Has `finish` make the result from this work's. That happens on the worker if `is_heavy` says so, and
    /// otherwise on the thread that takes the result.
    pub(crate) fn finishing_with<T: Send + 'static>(
        self,
        rank: &Arc<Rank>,
        is_heavy: fn(&A) -> bool,
        finish: impl FnOnce(A) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let rank = Arc::clone(rank);
        let next = move |first: A| {
            if !is_heavy(&first) {
                return Work::ready(finish(first));
            }
            on_worker(&rank, || finish(first))
        };
        self.and_then(next)
    }

    /// Goes on with the work that `next` makes from this work's result.
    pub(crate) fn and_then<T: Send + 'static>(
        self,
        next: impl FnOnce(A) -> Work<T> + Send + 'static,
    ) -> Work<T> {
        Work::composite(Chain(RefCell::new(Phase::First(self, Box::new(next)))))
    }
}

impl<A, T> Phase<A, T> {
    fn advance(&mut self, result: impl FnOnce(Work<A>) -> Result<A>) {
        let placeholder =
            Self::Second(Work::ready(Err(Error::new(ErrorKind::Panic, "making the result panicked"))));
        *self = match std::mem::replace(self, placeholder) {
            Self::First(first, next) => {
                Self::Second(result(first).map_or_else(|error| Work::ready(Err(error)), next))
            }
            second => second,
        };
    }
}

impl<A, T> Chain<A, T> {
    /// The second work, if the first has ended by the judgement of `has_ended`.
    fn second(&self, has_ended: impl FnOnce(&Work<A>) -> bool) -> Option<Ref<'_, Work<T>>> {
        if matches!(&*self.0.borrow(), Phase::First(first, _) if has_ended(first)) {
            self.0.borrow_mut().advance(Work::wait);
        }
        Ref::filter_map(
            self.0.borrow(),
            |phase| if let Phase::Second(second) = phase { Some(second) } else { None },
        )
        .ok()
    }
}

impl<A: Send, T: Send> Composite<T> for Chain<A, T> {
    fn is_completed(&self) -> bool {
        self.second(Work::is_completed).is_some_and(|second| second.is_completed())
    }

    fn wait_within(&self, timeout: &mut Duration) -> bool {
        self.second(|first| first.wait_within(timeout)).is_some_and(|second| second.wait_within(timeout))
    }

    fn error(&self) -> Option<Error> {
        self.second(|_| false)?.error()
    }

    fn cancel(&self) {
        if let Phase::First(first, _) = &*self.0.borrow() {
            first.cancel();
        }
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Result<T>> {
        loop {
            match self.0.get_mut() {
                Phase::First(first, _) => {
                    let result = ready!(Pin::new(first).poll(context));
                    self.0.get_mut().advance(|_| result);
                }
                Phase::Second(second) => return Pin::new(second).poll(context),
            }
        }
    }
}

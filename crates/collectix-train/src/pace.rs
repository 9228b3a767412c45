//! Keeps each poll short, however large the model.
//!
//! Work on a whole model is cut into slices, and the future yields to its executor between them. Large
//! buffers are freed on another thread.

use std::mem::take;
use std::ops::{Deref, DerefMut, Range};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use collectix::{Buffer, BufferMut, Element, Elements, ElementsMut, Group};

/// How many elements are processed between two yields, which takes about 30 µs. It is this short because tokio
/// looks at its timers only once in 61 polls.
pub(crate) const SLICE: usize = 32 << 10;
/// The most elements that one poll processes, where the work cannot be cut into slices.
pub(crate) const LONGEST_POLL: usize = 8 * SLICE;
/// Memory that is touched for the first time is this much slower, because of its page faults.
const PAGE_FAULT_COST: usize = 8;
/// What starting a collective or visiting a tensor costs, as a number of elements.
pub(crate) const CALL_COST: usize = SLICE / 8;

/// Counts the elements that were processed since the last yield.
#[derive(Default)]
pub(crate) struct Pacer(usize);

impl Pacer {
    /// Counts work that has been done, and yields once for each slice that it completes.
    pub async fn spend(&mut self, elements: usize) {
        self.0 += elements.min(LONGEST_POLL);
        std::future::poll_fn(|context| {
            let Some(left) = self.0.checked_sub(SLICE) else { return Poll::Ready(()) };
            self.0 = left;
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    /// Calls `work` on consecutive slices of `0..len`. Every slice but the last has `SLICE` elements.
    pub async fn for_slices(&mut self, len: usize, mut work: impl FnMut(Range<usize>)) {
        for slice in slices(len) {
            work(slice.clone());
            self.spend(slice.len()).await;
        }
    }
}

pub(crate) fn slices(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(SLICE).map(move |start| start..len.min(start + SLICE))
}

/// Runs a future without a break, for a call that is not async. The future may wait only for a [`Pacer`].
pub(crate) fn run_unpaced<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

/// A vector that grows a slice at a time, and is freed on another thread if it is large.
#[derive(Default)]
pub(crate) struct LargeVec<T: Element>(Vec<T>);

impl<T: Element> LargeVec<T> {
    /// A vector of zeros. The worker takes the page faults of a large one, since there is no telling what they cost.
    pub async fn zeroed(len: usize, group: &Group) -> collectix::Result<Self> {
        let make = move || {
            let mut zeros = Self::default();
            run_unpaced(zeros.set_len(len, &mut Pacer::default()));
            zeros
        };
        if len > SLICE { group.run_on_worker(make).await } else { Ok(make()) }
    }

    /// Sets the length. If that needs more room, the old elements are replaced by zeros rather than moved.
    pub async fn set_len(&mut self, len: usize, pacer: &mut Pacer) {
        if len > self.0.capacity() {
            *self = Self(Vec::with_capacity(len));
        }
        self.0.truncate(len);
        for slice in slices(len - self.0.len()) {
            self.0.resize(self.0.len() + slice.len(), T::default());
            pacer.spend(PAGE_FAULT_COST * slice.len()).await;
        }
    }
}

impl<T: Element> From<Vec<T>> for LargeVec<T> {
    fn from(elements: Vec<T>) -> Self {
        Self(elements)
    }
}

impl<T: Element> Drop for LargeVec<T> {
    fn drop(&mut self) {
        if self.0.capacity() > SLICE {
            collectix::dispose(take(&mut self.0));
        }
    }
}

impl<T: Element> Deref for LargeVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Element> DerefMut for LargeVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T: Element> Buffer for LargeVec<T> {
    type Element = T;

    fn elements(&self) -> Elements<'_, T> {
        self.0.elements()
    }
}

impl<T: Element> BufferMut for LargeVec<T> {
    fn elements_mut(&mut self) -> ElementsMut<'_, T> {
        self.0.elements_mut()
    }
}

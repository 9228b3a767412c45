//! Keeps each poll short, however large the model.
//!
//! Work on a whole model is cut into slices, and the future yields to its executor between them.

use std::ops::Range;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// How many elements are processed between two yields, which takes about 30 µs. It is this short because tokio
/// looks at its timers only once in 61 polls.
pub(crate) const SLICE: usize = 32 << 10;
/// The most elements that one poll processes, where the work cannot be cut into slices.
pub(crate) const LONGEST_POLL: usize = 8 * SLICE;
/// Memory that is touched for the first time is this much slower, because of its page faults.
pub(crate) const PAGE_FAULT_COST: usize = 8;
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

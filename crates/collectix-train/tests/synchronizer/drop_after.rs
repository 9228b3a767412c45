//! Drops a future at a chosen await.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

/// Gives up on the future when it has been pending so many times.
pub async fn drop_after<F: Future>(mut pendings: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Pending if pendings > 1 => {
            pendings -= 1;
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(output) => Poll::Ready(Some(output)),
    })
    .await
}

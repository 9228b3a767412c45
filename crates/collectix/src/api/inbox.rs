//! A stream of the messages that any rank sends with one tag.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use collectix_core::engine::Request;
use collectix_core::signature::Signature;
use futures::stream::{FusedStream, Stream, StreamExt};
use serde::de::DeserializeOwned;

use super::Group;
use super::any_length::{self, Received};
use crate::error::{ErrorKind, Result};
use crate::{DType, Element, Work};

const DEFAULT_LIMIT: usize = 256 << 20;

/// The messages of one tag, of any length and from any rank, each with the rank of its sender. [`Group::inbox`] and
/// [`Group::value_inbox`] make one.
///
/// An inbox may be raced against anything, and loses no message. Those of one sender come in the order in which they were
/// sent. It is [patient](Group::patient), so it may stand idle for any time.
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> collectix::Result<()> {
/// let [server, client] = collectix::local(2)?.try_into().unwrap();
/// tokio::spawn(async move {
///     for len in [3, 1000] {
///         client.send(vec![1_u8; len], 0, 7).await.unwrap();
///     }
/// });
///
/// let (mut requests, mut lengths) = (server.inbox::<u8>(7), Vec::new());
/// loop {
///     tokio::select! {
///         request = requests.recv() => match request.transpose()? {
///             Some((bytes, _sender)) => lengths.push(bytes.len()),
///             None => break, // The client has left.
///         },
///         () = tokio::time::sleep(Duration::from_millis(1)) => { /* other work */ }
///     }
/// }
/// assert_eq!(lengths, [3, 1000]);
/// # Ok(()) }
/// ```
///
/// | what happens | what the inbox yields |
/// | --- | --- |
/// | A message is of another type, or over the [limit](Self::with_limit) | [`InvalidData`](ErrorKind::InvalidData), as its send does. The inbox goes on. |
/// | A value cannot be deserialised | `InvalidData`, and its send succeeds. The inbox goes on. |
/// | The group fails, as it does when a member dies | The group's error, and then `None` |
/// | A member dies, and the group is [isolated](Group::isolated) | An error only if its message was under way. The inbox goes on. |
/// | All other members have left, or it is [closed](Self::close) | `None` |
///
/// A sender's call ends when the inbox has taken its message, which an inbox does only after it has been polled, and for one
/// message at a time. So a slow receiver holds its senders back.
///
/// Dropping an inbox leaves later messages to other receives. If it had just taken one, that is discarded with a warning.
/// To rule that out, close it and read it to its end.
#[must_use = "an inbox receives nothing until it is polled"]
pub struct Inbox<M> {
    group: Group,
    tag: u32,
    dtype: DType,
    flags: u32,
    limit: usize,
    start: Start<M>,
    /// The receive outlives the future that polls the inbox, which is what makes that future safe to drop.
    pending: Option<Work<Option<Received<M>>>>,
    is_closed: bool,
}

type Start<M> = fn(&Group, Result<Request>) -> Work<Option<Received<M>>>;

/// # Inboxes
impl Group {
    /// A stream of the messages that any rank [sends](Self::send) with this tag, whatever their lengths.
    ///
    /// Several inboxes of one tag share its messages, and each message goes to one of them.
    #[track_caller]
    pub fn inbox<T: Element>(&self, tag: u32) -> Inbox<Vec<T>> {
        Inbox::new(self, tag, (T::DTYPE, 0), |group, request| group.recv_any_length(request, None))
    }

    /// As [`inbox`](Self::inbox), for the values of [`send_value`](Self::send_value). A large value is deserialised on a
    /// background thread.
    #[track_caller]
    pub fn value_inbox<V: DeserializeOwned + Send + 'static>(&self, tag: u32) -> Inbox<V> {
        let start: Start<V> =
            |group, request| group.recv_decoded("value_inbox", request, |received| received);
        Inbox::new(self, tag, (DType::U8, Signature::VALUE), start)
    }
}

impl<M> Inbox<M> {
    #[track_caller]
    fn new(group: &Group, tag: u32, (dtype, flags): (DType, u32), start: Start<M>) -> Self {
        let group = Group { origin: Some(group.submission().origin), ..group.patient() };
        let flags = flags | Signature::INBOX;
        Self { group, tag, dtype, flags, limit: DEFAULT_LIMIT, start, pending: None, is_closed: false }
    }

    /// Sets the longest message in bytes, which is 256 MiB unless set. A longer one is declined before any memory is
    /// allocated for it.
    pub fn with_limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// The next message and the rank of its sender, or `None` at the end. This is the stream's `next`.
    ///
    /// # Cancel safety
    ///
    /// This is cancel safe. A message that arrives after the future has been dropped is kept for the next call.
    pub async fn recv(&mut self) -> Option<Result<(M, usize)>> {
        self.next().await
    }

    /// Takes no further message. One that has already been taken is still yielded, and then the stream ends.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.pending.iter().for_each(Work::cancel);
    }
}

impl<M> Stream for Inbox<M> {
    type Item = Result<(M, usize)>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        while !this.is_terminated() {
            let pending = this.pending.get_or_insert_with(|| {
                let signature = any_length::signature(this.dtype, this.limit, this.flags);
                (this.start)(&this.group, this.group.check_address(signature, None, this.tag))
            });
            let result = ready!(Pin::new(pending).poll(context));
            this.pending = None;
            match result {
                Ok(None) => {}
                Ok(Some(received)) => return Poll::Ready(Some(Ok(received))),
                // The engine also cancels the receive when no sender is left.
                Err(error) if error.kind() == ErrorKind::Cancelled => this.is_closed = true,
                Err(error) => {
                    this.is_closed |= !error.spares_group();
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }
}

impl<M> FusedStream for Inbox<M> {
    fn is_terminated(&self) -> bool {
        self.is_closed && self.pending.is_none()
    }
}

impl<M> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<M> fmt::Debug for Inbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("group", &self.group).field("tag", &self.tag).finish_non_exhaustive()
    }
}

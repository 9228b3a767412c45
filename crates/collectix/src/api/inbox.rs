//! A stream of the messages that any rank sends with one tag.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use collectix_core::engine::Request;
use collectix_core::leniency::{InboxRules, Leniency};
use collectix_core::signature::Signature;
use futures::FutureExt;
use futures::stream::{FusedStream, Stream, StreamExt};
use futures::task::AtomicWaker;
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
/// | A member dies or stops, and the group is [isolated](Group::isolated) | `PeerLost` or `Timeout` if it had begun to send, and otherwise nothing. The inbox goes on. |
/// | All other members have left, or it is [closed](Self::close) | `None` |
///
/// A sender's call ends when the inbox has taken its message, which an inbox does only after it has been polled, and for one
/// message at a time. So a slow receiver holds its senders back. Senders that wait take turns, and one that stops in
/// mid-message holds up the others for only about 0.1 s.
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
    /// The receive for the next message. It outlives the future that polls the inbox, which makes that future safe to drop.
    next: Option<Receive<M>>,
    /// The receives whose messages have stopped arriving. No later message of their senders is taken meanwhile.
    stalled: Vec<Receive<M>>,
    last_sender: Option<usize>,
    /// Woken when `next` stalls.
    waker: Arc<AtomicWaker>,
    on_stall: Arc<dyn Fn() + Send + Sync>,
    is_closed: bool,
}

struct Receive<M> {
    work: Work<Option<Received<M>>>,
    rules: Arc<InboxRules>,
    /// It has been cancelled, only so that it can be posted again with fewer senders excluded.
    is_outdated: bool,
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
        let (waker, runtime) = (Arc::<AtomicWaker>::default(), Arc::clone(group.member.rank.runtime()));
        let shared = Arc::clone(&waker);
        // Waking runs the executor's code, which must not happen under the rank's lock.
        let on_stall = Arc::new(move || {
            let waker = Arc::clone(&shared);
            runtime.spawn_blocking(Box::new(move || waker.wake()));
        });
        let (next, stalled, last_sender, is_closed) = Default::default();
        Self {
            group,
            tag,
            dtype,
            flags,
            limit: DEFAULT_LIMIT,
            start,
            next,
            stalled,
            last_sender,
            waker,
            on_stall,
            is_closed,
        }
    }

    fn post(&self) -> Receive<M> {
        let rules = Arc::new(InboxRules {
            last_sender: self.last_sender,
            excluded: self
                .stalled
                .iter()
                .filter_map(|receive| receive.rules.stalled_on.get().copied())
                .collect(),
            stalled_on: OnceLock::new(),
            on_stall: Arc::clone(&self.on_stall),
        });
        let signature =
            Signature { root: self.tag, ..any_length::signature(self.dtype, self.limit, self.flags) };
        let leniency = Leniency { inbox: Some(Arc::clone(&rules)), ..Leniency::default() };
        let work = (self.start)(&self.group, Ok(Request::Message { signature, peer: None, leniency }));
        Receive { work, rules, is_outdated: false }
    }

    /// The result of whichever receive ends next.
    fn poll_receives(&mut self, context: &mut Context) -> Poll<Result<Option<Received<M>>>> {
        loop {
            for index in 0..self.stalled.len() {
                let Poll::Ready(result) = self.stalled[index].work.poll_unpin(context) else { continue };
                self.stalled.swap_remove(index);
                if let Some(next) = &mut self.next {
                    next.is_outdated = true;
                    next.work.cancel();
                }
                return Poll::Ready(result);
            }
            let Some(mut next) = self.next.take().or_else(|| (!self.is_closed).then(|| self.post())) else {
                return Poll::Pending;
            };
            match next.work.poll_unpin(context) {
                Poll::Ready(Err(error)) if next.is_outdated && error.kind() == ErrorKind::Cancelled => {
                    return Poll::Ready(Ok(None));
                }
                Poll::Ready(result) => return Poll::Ready(result),
                Poll::Pending => self.waker.register(context.waker()),
            }
            if next.rules.stalled_on.get().is_none() {
                self.next = Some(next);
                return Poll::Pending;
            }
            self.stalled.push(next);
        }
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
        self.next.iter().for_each(|next| next.work.cancel());
    }
}

impl<M> Stream for Inbox<M> {
    type Item = Result<(M, usize)>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        while !self.is_terminated() {
            match ready!(self.poll_receives(context)) {
                Ok(None) => {}
                Ok(Some((message, sender))) => {
                    self.last_sender = self.group.world_rank(sender);
                    return Poll::Ready(Some(Ok((message, sender))));
                }
                // The engine also cancels the receive when no sender is left.
                Err(error) if error.kind() == ErrorKind::Cancelled => self.is_closed = true,
                Err(error) => {
                    self.last_sender = error.ranks().first().copied();
                    if !error.spares_group() {
                        (self.is_closed, self.next, self.stalled) = (true, None, Vec::new());
                    }
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }
}

impl<M> FusedStream for Inbox<M> {
    fn is_terminated(&self) -> bool {
        self.is_closed && self.next.is_none() && self.stalled.is_empty()
    }
}

impl<M> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.close();
        // The engine may be the last to drop `on_stall`.
        self.waker.take();
    }
}

impl<M> fmt::Debug for Inbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("group", &self.group).field("tag", &self.tag).finish_non_exhaustive()
    }
}

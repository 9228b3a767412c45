//! Sends and receives between two ranks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use collectix_core::engine::{Envelope, Request, Success};
use collectix_core::leniency::{Leniency, Patience};
use collectix_core::operation::Buffers;
use collectix_core::signature::{Method, Signature};

use super::memory::{NOTHING, Pair, Sink, Source};
use super::receipt::Receipt;
use super::{Group, hand_back};
use crate::buffer::len;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Extents;
use crate::progress::OwnedBuffers;
use crate::progress::lend_all;
use crate::{Buffer, BufferMut, Element, Work};

/// Whether this process has ever had a send or a receive refused. Until then, none looks for placeholders.
static HAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// One send or receive of a [batch](Group::batch).
#[derive(Debug)]
#[non_exhaustive]
pub enum Transfer<S, R = S> {
    /// As [`Group::send`].
    Send {
        /// What to send.
        buffer: S,
        /// The receiver's rank.
        to: usize,
        /// Matches the receive.
        tag: u32,
    },
    /// As [`Group::recv`].
    Recv {
        /// Where to receive.
        buffer: R,
        /// The sender's rank.
        from: usize,
        /// Matches the send.
        tag: u32,
    },
}

/// # Point to point
///
/// A send matches the receive with its tag, in whatever order they were made. Messages from one rank
/// with one tag match in order. Both sides must have the same type and length. These calls have no
/// place in the order of the collectives, and run beside them. An [`inbox`](Self::inbox) takes messages of any length.
///
/// ```
/// let groups = collectix::local(2)?;
/// let sends = [groups[0].send(vec![1], 1, 7), groups[0].send(vec![2], 1, 8)];
/// assert_eq!(groups[1].recv(vec![0], 0, 8).wait()?, [2]);
/// assert_eq!(groups[1].recv_any(vec![0], 7).wait()?, (vec![1], 0));
/// # for send in sends { send.wait()?; }
/// # Ok::<(), collectix::Error>(())
/// ```
impl Group {
    /// Sends to a rank, which may be this one. However short the message, this ends only once a receive
    /// has matched it.
    #[doc = cancel_safety!(send)]
    #[track_caller]
    pub fn send<B: Buffer + 'static>(&self, buffer: B, to: usize, tag: u32) -> Work<B> {
        let request = self.message(Method::Send, &buffer, Some(to), tag);
        self.start(request, Pair(buffer, NOTHING), |Pair(buffer, _), result| hand_back(buffer, result))
    }

    /// Receives from a rank.
    #[doc = cancel_safety!(recv)]
    #[track_caller]
    pub fn recv<B: BufferMut + 'static>(&self, buffer: B, from: usize, tag: u32) -> Work<B> {
        let request = self.message(Method::Recv, &buffer, Some(from), tag);
        self.start(request, Pair(NOTHING, buffer), |Pair(_, buffer), result| hand_back(buffer, result))
    }

    /// Receives from whichever rank sends with this tag, and says which that was.
    #[doc = cancel_safety!(recv)]
    #[track_caller]
    pub fn recv_any<B: BufferMut + 'static>(&self, buffer: B, tag: u32) -> Work<(B, usize)> {
        let (request, group) = (self.message(Method::Recv, &buffer, None, tag), self.clone());
        self.start(request, Pair(NOTHING, buffer), move |Pair(_, buffer), result| {
            match result.and_then(|success| group.sender(success)) {
                Ok(sender) => Ok((buffer, sender)),
                Err(error) => Err(error.returning(buffer)),
            }
        })
    }

    /// Runs the transfers together, so that no order among them can deadlock, and returns their buffers
    /// in the order given. If any is refused, none starts.
    #[doc = cancel_safety!(batch)]
    #[track_caller]
    pub fn batch<B: BufferMut + 'static>(
        &self,
        transfers: impl IntoIterator<Item = Transfer<B>>,
    ) -> Work<Vec<B>> {
        let transfers: Vec<_> = transfers.into_iter().collect();
        let requests = match self.messages(&transfers) {
            Ok(requests) => requests,
            Err(error) => {
                let buffers: Vec<B> = transfers.into_iter().map(Transfer::into_buffer).collect();
                return Work::ready(Err(error.returning(buffers)));
            }
        };
        let (mut works, receipt) = (Vec::new(), Receipt::default());
        for (request, transfer) in requests.into_iter().zip(transfers) {
            let receipt = matches!(transfer, Transfer::Recv { .. }).then(|| receipt.clone());
            works.push(self.start(Ok(request), BatchItem(transfer), move |item, result| {
                receipt.iter().for_each(|receipt| receipt.note(&result));
                Ok((item.0.into_buffer(), result.err()))
            }));
        }
        let collect = |(buffers, first_error): &mut (Vec<B>, Option<Error>),
                       result: Result<(B, Option<Error>)>| {
            let (buffer, error) =
                result.map_or_else(|error| (None, Some(error)), |(buffer, error)| (Some(buffer), error));
            buffers.extend(buffer);
            *first_error = first_error.take().or(error);
        };
        let all =
            Work::join(works, collect, |(buffers, error)| hand_back(buffers, error.map_or(Ok(()), Err)));
        receipt.guard(self, all)
    }

    #[track_caller]
    pub(super) fn run_batch<S: Buffer, R: BufferMut>(&self, transfers: Vec<Transfer<S, R>>) -> Result<()> {
        let (rank, submission) = (&self.member.rank, self.submission());
        rank.check_process()?;
        let requests = self.messages(&transfers)?;
        let recorded =
            Vec::from_iter(requests.iter().filter_map(|request| self.record(request, &submission)));
        recorded.iter().for_each(|call| call.note_wait());
        let result = lend_all(&mut transfers.into_iter().map(BatchItem).collect::<Vec<_>>(), |borrowed| {
            let start = |(request, buffers)| {
                rank.call(&self.member.roster, &submission, &request).start(buffers, None)
            };
            let tickets: Vec<usize> = requests.into_iter().zip(borrowed).map(start).collect();
            let finish = |ticket| {
                rank.wait(ticket, &mut { Duration::MAX });
                rank.collect(ticket)
            };
            let (borrowed, results): (_, Vec<_>) = tickets.into_iter().map(finish).unzip();
            (borrowed, results.into_iter().try_for_each(|result| result.map(drop)))
        });
        recorded.iter().for_each(|call| call.note_end());
        rank.runtime().resume();
        result
    }

    #[track_caller]
    pub(super) fn message<B: Buffer>(
        &self,
        method: Method,
        buffer: &B,
        rank: Option<usize>,
        tag: u32,
    ) -> Result<Request> {
        self.address(Signature::new(method, B::Element::DTYPE, len(buffer)), rank, tag)
    }

    /// The request for a lone send or receive, which must be started next.
    #[track_caller]
    pub(super) fn address(&self, message: Signature, rank: Option<usize>, tag: u32) -> Result<Request> {
        let (is_send, checked) =
            (message.method() == Some(Method::Send), self.check_address(message, rank, tag));
        // A rank that does not exist may be the program's way of saying "no neighbour", which skips no step.
        if checked.is_err() && !self.options.strict {
            return checked;
        }
        self.admit_transfers(checked, || vec![self.envelope(is_send, rank, tag)])
    }

    /// Passes on the outcome of checking a call's sends and receives. It notes a refusal, and otherwise starts the
    /// placeholders for the steps that were refused before. Every such check must come through here, once.
    #[track_caller]
    pub(super) fn admit_transfers<T>(
        &self,
        checked: Result<T>,
        envelopes: impl FnOnce() -> Vec<Envelope>,
    ) -> Result<T> {
        if checked.is_ok() && !HAS_REFUSED.load(Relaxed) {
            return checked;
        }
        HAS_REFUSED.store(true, Relaxed);
        let (submission, envelopes, mut placeholders) = (self.submission(), envelopes(), Vec::new());
        self.member.rank.with_engine(|engine| match &checked {
            Ok(_) => placeholders = engine.poll_placeholders(&submission, &envelopes),
            Err(error) => engine.handle_refused_transfers(
                submission.group,
                submission.origin,
                &envelopes,
                &error.to_string(),
            ),
        });
        for envelope in placeholders {
            // If it fails, so does the group, and with it the transfer behind it. Only that one has a timeout.
            let leniency = Leniency { patience: Some(Patience::default()), ..Leniency::default() };
            let request =
                Request::Message { signature: envelope.placeholder(), peer: envelope.peer, leniency };
            drop(self.start(Ok(request), Pair(NOTHING, NOTHING), |_, _| Ok(())));
        }
        checked
    }

    pub(super) fn envelope(&self, is_send: bool, rank: Option<usize>, tag: u32) -> Envelope {
        Envelope { is_send, tag, peer: rank.and_then(|rank| self.world_rank(rank)) }
    }

    fn check_address(&self, message: Signature, rank: Option<usize>, tag: u32) -> Result<Request> {
        let method = message.method().expect("the signature was made here");
        let rank = rank.map(|rank| self.check_rank(method, "the other end", rank)).transpose()?;
        let signature = Signature { root: tag, ..message };
        Ok(Request::Message {
            signature,
            peer: rank.map(|rank| self.member.roster.peer(rank)),
            leniency: Default::default(),
        })
    }

    /// The rank of the peer that a receive matched.
    pub(super) fn sender(&self, success: Success) -> Result<usize> {
        let Success::Peer(peer) = success else { unreachable!("a receive ends with its sender") };
        self.member.roster.rank_of(peer).ok_or_else(|| {
            Error::new(ErrorKind::InvalidData, format!("recv: rank {peer} sent, but is not in the group"))
                .blaming(vec![peer])
        })
    }

    #[track_caller]
    fn messages<S: Buffer, R: Buffer>(&self, transfers: &[Transfer<S, R>]) -> Result<Vec<Request>> {
        let messages = transfers.iter().map(|transfer| match *transfer {
            Transfer::Send { ref buffer, to, tag } => {
                (Signature::new(Method::Send, S::Element::DTYPE, len(buffer)), to, tag)
            }
            Transfer::Recv { ref buffer, from, tag } => {
                (Signature::new(Method::Recv, R::Element::DTYPE, len(buffer)), from, tag)
            }
        });
        let checked =
            messages.clone().map(|(message, rank, tag)| self.check_address(message, Some(rank), tag));
        let envelopes = messages.map(|(message, rank, tag)| {
            self.envelope(message.method() == Some(Method::Send), Some(rank), tag)
        });
        self.admit_transfers(checked.collect(), || envelopes.collect())
    }
}

impl<B> Transfer<B> {
    fn into_buffer(self) -> B {
        let (Self::Send { buffer, .. } | Self::Recv { buffer, .. }) = self;
        buffer
    }
}

struct BatchItem<S, R>(Transfer<S, R>);

impl<S: Buffer, R: BufferMut> Buffers for BatchItem<S, R> {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        match &mut self.0 {
            Transfer::Send { buffer, .. } => (buffer.read_from(input_at.unwrap_or(0)), &mut []),
            Transfer::Recv { buffer, .. } => (&[], buffer.write_from(output_at.unwrap_or(0))),
        }
    }
}

impl<B: BufferMut + 'static> OwnedBuffers for BatchItem<B, B> {
    fn extents(&mut self) -> Extents {
        match &mut self.0 {
            Transfer::Send { buffer, .. } => {
                Extents { input: buffer.readable_extents(), ..Extents::default() }
            }
            Transfer::Recv { buffer, .. } => {
                Extents { output: buffer.writable_extents(), ..Extents::default() }
            }
        }
    }
}

//! A connected queue pair as a [`Link`]. When the queue pair breaks, the link carries on over TCP for good.

use std::sync::Arc;

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::{Arrival, Placement, copy_units};
use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use metrics::{Counter, counter};

use super::cache::Cache;
use super::notice::Notice;
use super::outbound::Outbound;
use super::receiver::Receiver;
use super::replay::Replay;
use super::ring::Rings;
use super::sender::Sender;
use super::wire::Wire;
use crate::platform::verbs::{Completion, RemoteMemory};
use crate::telemetry::LinkMeters;
use crate::transport::connector::Ranks;
use crate::transport::resumable::ResumableStream;
use crate::transport::{Link, Wake};

/// One end of a queue pair that has been connected.
pub(super) struct Connected {
    pub wire: Arc<dyn Wire>,
    pub rings: Rings,
    /// The start of the peer's rings.
    pub peer: RemoteMemory,
    pub cache: Arc<Cache>,
}

/// The way to the same peer over TCP.
pub(super) struct Fallback {
    pub link: Box<dyn Link>,
    /// The link's own stream. A replay goes ahead of its first frame.
    pub stream: Arc<ResumableStream>,
    pub ranks: Ranks,
}

pub(super) struct RdmaLink {
    pub outbound: Arc<Outbound>,
    /// Present until the peer's replay has been read.
    wire: Option<Arc<dyn Wire>>,
    replay: Replay,
    /// Present until every frame of that replay has been consumed.
    receiver: Option<Receiver>,
    corrupt: Option<Corrupt>,
    pub cache: Arc<Cache>,
    tcp: Box<dyn Link>,
    /// The bytes of the frames that have gone to the stream since it last held nothing.
    given_to_stream: usize,
    meters: LinkMeters,
    placed_bytes: Counter,
}

impl RdmaLink {
    /// The caller must run [`Outbound::attend`].
    pub fn new(connected: Connected, Fallback { link, stream, ranks }: Fallback, meters: LinkMeters) -> Self {
        let Connected { wire, rings: Rings { sending, receiving }, peer, cache } = connected;
        let labels = [("rank", ranks.own.to_string()), ("peer", ranks.peer.to_string())];
        Self {
            outbound: Outbound::new(Sender::new(Arc::clone(&wire), sending, peer), stream, ranks),
            wire: Some(wire),
            replay: Replay::default(),
            receiver: Some(Receiver::new(receiving)),
            corrupt: None,
            cache,
            tcp: link,
            given_to_stream: 0,
            meters,
            placed_bytes: counter!("collectix_rdma_placed_bytes_total", &labels),
        }
    }

    /// Handles the queue pair's completions, and reads the peer's replay once there may be one.
    fn poll(&mut self) {
        let (Some(wire), Some(receiver), None) = (&self.wire, &mut self.receiver, self.corrupt) else {
            return;
        };
        let (outbound, mut outcome) = (&self.outbound, Ok(()));
        let mut handle = |completion| match completion {
            Completion::Written(id) => {
                outbound.with_sender(|sender| sender.handle_written(id)).map_or(Ok(()), Ok)
            }
            Completion::Immediate(value) => match Notice::decode(value)? {
                notice if notice.is_for_receiver() => receiver.handle_notice(notice),
                notice => outbound.with_sender(|sender| sender.handle_notice(notice)).unwrap_or(Ok(())),
            },
        };
        if let Err(error) = wire.poll(&mut |completion| outcome = outcome.and_then(|()| handle(completion))) {
            outbound.fall_back(error);
        }
        match outcome
            .and_then(|()| Ok(outbound.has_fallen_back() && self.replay.read(&outbound.stream, receiver)?))
        {
            Ok(true) => self.wire = None,
            Ok(false) => {}
            Err(corrupt) => self.corrupt = Some(corrupt),
        }
    }

    /// Tells the sender where the peeked frame's payload is to go, if the receiver has just decided that.
    fn send_request(&mut self) {
        if let Some((notice, bytes)) = self.receiver.as_mut().and_then(Receiver::take_request) {
            self.outbound.with_sender(|sender| sender.notify(notice, bytes));
        }
    }

    fn poll_for_payload(&mut self) {
        if self.receiver.as_ref().is_some_and(Receiver::awaits_payload) {
            self.poll();
        }
    }
}

impl collectix_core::link::Link for RdmaLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        if let Some(Some(room)) = self.outbound.with_sender(|sender| sender.room(wanted)) {
            return Some(room);
        }
        self.poll();
        self.outbound.with_sender(|sender| sender.room(wanted)).unwrap_or_else(|| self.tcp.room(wanted))
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        let Some(is_deferred) = self.outbound.with_sender(|sender| sender.send(header, payload)) else {
            self.given_to_stream += Header::SIZE + payload.len();
            return self.tcp.send(header, payload);
        };
        self.meters.sent.increment(payload.len() as u64);
        if is_deferred {
            self.outbound.deferred.notify_one();
        }
    }

    fn flush(&mut self) -> usize {
        let acknowledgement = self.receiver.as_mut().and_then(Receiver::take_acknowledgement);
        let held = self.outbound.with_sender(|sender| {
            sender.flush();
            acknowledgement.into_iter().for_each(|notice| sender.notify(notice, 0..0));
            sender.held()
        });
        if held == Some(0) {
            return 0;
        }
        self.poll();
        self.outbound.with_sender(|sender| sender.held()).unwrap_or_else(|| {
            // The stream also counts those bytes of the replay that belong to no undelivered frame.
            let held = self.tcp.flush().min(self.given_to_stream + self.outbound.take_replayed());
            self.given_to_stream = held;
            held
        })
    }

    fn kind(&self) -> Option<&'static str> {
        if self.outbound.has_fallen_back() { self.tcp.kind() } else { Some(self.meters.kind) }
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if self.receiver.as_ref().is_some_and(Receiver::is_empty) {
            self.poll();
            self.receiver.take_if(|receiver| self.wire.is_none() && receiver.is_empty());
        }
        match (&mut self.receiver, self.corrupt) {
            (_, Some(corrupt)) => Err(corrupt),
            (Some(receiver), None) => receiver.peek(),
            (None, None) => self.tcp.peek(),
        }
    }

    fn payload(&mut self) -> &[u8] {
        self.poll_for_payload();
        if self.receiver.as_mut().is_some_and(|receiver| receiver.payload().is_empty()) {
            self.send_request();
        }
        match &mut self.receiver {
            Some(receiver) => receiver.payload(),
            None => self.tcp.payload(),
        }
    }

    fn consume(&mut self, bytes: usize) {
        let Some(receiver) = &mut self.receiver else { return self.tcp.consume(bytes) };
        receiver.consume(bytes);
        self.meters.received.increment(bytes as u64);
    }

    fn offer_target(&mut self, target: &mut [u8]) -> Option<Placement> {
        let receiver = self.receiver.as_mut().filter(|_| !self.outbound.has_fallen_back())?;
        let placement = receiver.offer_target(target, |target| self.cache.find(target));
        self.send_request();
        placement
    }

    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        self.poll_for_payload();
        let Some(receiver) = &mut self.receiver else { return self.tcp.land(target, unit) };
        if let Some(len) = receiver.land_placed(target) {
            self.placed_bytes.increment(len as u64);
            self.meters.received.increment(len as u64);
            return len;
        }
        let landed = copy_units(receiver.payload(), target, unit);
        self.consume(landed);
        self.send_request();
        landed
    }

    /// What the peer's adapter has sent is here already. What it has replayed may not be.
    fn is_settled(&mut self) -> bool {
        let progress = |this: &Self| this.receiver.as_ref().map(|it| (it.progress(), this.wire.is_some()));
        let before = progress(self);
        self.outbound.follow_peer();
        let has_stream_ended = self.tcp.is_settled();
        self.poll();
        has_stream_ended && progress(self) == before
    }
}

impl Link for RdmaLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        let Some(wire) = self.wire.clone() else { return self.tcp.watch(for_room) };
        let mut wakers: Vec<BoxFuture<'static, ()>> = Vec::new();
        match wire.watch() {
            Ok(completion) => wakers.push(completion),
            Err(error) => self.outbound.fall_back(error),
        }
        // The Transport may have read the stream ahead, and so hidden it from the task.
        self.outbound.follow_peer();
        // A completion from before this raises no event, so the engine's last look must find it handled.
        self.poll();
        self.outbound.with_sender(Sender::check_for_stall);
        if !self.outbound.has_fallen_back() {
            let outbound = Arc::clone(&self.outbound);
            wakers.push(async move { outbound.fell_back.notified().await }.boxed());
        } else if let Wake::Ready(ready) = self.tcp.watch(for_room) {
            wakers.push(ready);
        }
        if wakers.is_empty() { Wake::Doorbell } else { Wake::Ready(select_all(wakers).map(drop).boxed()) }
    }
}

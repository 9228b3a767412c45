//! A byte stream between two ranks that outlives its TCP connections, and yields only the bytes that were sent.
//!
//! The sender cuts the stream into [records](record), and keeps them until they are acknowledged. When a connection
//! breaks, goes silent or damages a byte, the Transport attaches a new one. The sender then starts again from the last
//! acknowledged record, and the receiver drops what it has yielded before. A connection may be [several](striping).
//!
//! Invariants:
//!
//! - No byte of a record with a checksum is yielded before the whole record has been checked.
//! - A record is acknowledged only once its reader has taken it. So the sender's window also bounds how much a receiver
//!   can be made to read ahead.
//! - The old connection stays attached until the new one is ready. So what a peer sent before it died can still be read.
//! - Every record carries an acknowledgement for the other direction, and no record carries only that. So no byte is on
//!   its way to a rank that expects none.

mod carrier;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod readiness;
mod receiver;
mod record;
mod sender;
mod socket;
mod striping;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};

use collectix_core::connection::Ending;
use futures::future::{BoxFuture, OptionFuture};
use metrics::Counter;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use self::carrier::Carrier;
use self::receiver::Receiver;
pub(crate) use self::record::MAX_RECORD;
use self::sender::Sender;
use self::socket::{Reader, Socket};
use self::striping::Striped;
use super::auth::is_hangup;
use super::stream::MaybeTlsStream;

/// A data stream takes no more frames while it holds this many unacknowledged bytes.
pub(crate) const WINDOW: usize = 8 << 20;

/// An authenticated connection that is ready to carry a stream.
pub(crate) struct Connection {
    pub stream: MaybeTlsStream,
    /// The acceptor's last message of the handshake, which has yet to be sent.
    pub greeting: Vec<u8>,
    /// What the peer has acknowledged in the handshake.
    pub acknowledged: u64,
    /// Set if rails may be added to the connection. It differs from that of the stream's earlier connections.
    pub striping: Option<u64>,
}

impl Connection {
    /// A connection that has no greeting to send, and is not striped.
    pub fn new(stream: MaybeTlsStream, acknowledged: u64) -> Self {
        Self { stream, greeting: Vec::new(), acknowledged, striping: None }
    }
}

/// One rail of one striped connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RailId {
    pub striping: u64,
    pub number: u32,
}

/// Any thread may use it. The session's task awaits its signals.
pub(crate) struct ResumableStream {
    state: Mutex<State>,
    reader: Reader,
    /// The connection has failed.
    pub has_failed: Notify,
    /// The peer wants an acknowledgement.
    pub owes_acknowledgement: Notify,
    needs_flush: Notify,
    is_attached: Notify,
}

struct State {
    sender: Sender,
    receiver: Receiver,
    carrier: Option<Carrier>,
    /// Counts the connections that have been attached.
    generation: u64,
    /// How the current connection failed, until the session's task takes it.
    failure: Option<Ending>,
    /// The peer is about to replace the current connection, so its failure is no news.
    is_being_replaced: bool,
    /// The bytes that have been written since the kernel last had them all.
    held: usize,
    /// Payload that the Transport has read ahead of the engine.
    read_ahead: VecDeque<u8>,
}

/// How far a stream has got. Two readings are equal if nothing has happened between them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Position {
    pub sent: u64,
    pub acknowledged: u64,
    pub received: u64,
    pub bytes_read: u64,
    pub generation: u64,
}

/// A stream that one thread has to itself.
pub(crate) struct LockedStream<'a> {
    state: MutexGuard<'a, State>,
    stream: &'a ResumableStream,
}

impl ResumableStream {
    /// A stream for control packets. They are few, so they always have checksums.
    pub fn for_control() -> Self {
        Self::new(Sender::new(true, 16 << 10), Receiver::new(512), Reader::Transport)
    }

    pub fn for_data(has_checksums: bool) -> Self {
        Self::new(Sender::new(has_checksums, WINDOW / 2), Receiver::new(16 << 10), Reader::Engine)
    }

    fn new(sender: Sender, receiver: Receiver, reader: Reader) -> Self {
        let (carrier, generation, failure, is_being_replaced, held, read_ahead) = Default::default();
        let state =
            State { sender, receiver, carrier, generation, failure, is_being_replaced, held, read_ahead };
        let [has_failed, owes_acknowledgement, needs_flush, is_attached] = Default::default();
        Self { state: Mutex::new(state), reader, has_failed, owes_acknowledgement, needs_flush, is_attached }
    }

    #[inline]
    pub fn lock(&self) -> LockedStream<'_> {
        LockedStream { state: self.state.lock(), stream: self }
    }

    /// Carries on over a new connection, and closes the old one.
    pub fn attach(&self, connection: Connection) {
        let mut this = self.lock();
        let state = &mut *this.state;
        // TLS checks every byte itself.
        state.sender.has_checksums &= connection.stream.session.is_none();
        state.sender.acknowledge(connection.acknowledged);
        state.sender.rewind();
        state.receiver.restart();
        (state.generation, state.failure, state.is_being_replaced) = (state.generation + 1, None, false);
        state.carrier = None;
        match Carrier::new(connection, self.reader) {
            Ok(carrier) => state.carrier = Some(carrier),
            Err(error) => this.fail(&error),
        }
        this.flush_to_the_end();
        self.is_attached.notify_waiters();
    }

    /// Waits until the stream may have room or something to read. Only the Transport's thread may wait for a control stream.
    pub async fn ready(&self, for_room: bool) {
        let (is_attached, ready) = (self.is_attached.notified(), self.lock().watch(for_room));
        tokio::select! {
            () = is_attached => {}
            Some(()) = OptionFuture::from(ready) => {}
        }
    }

    /// Transmits what [`LockedStream::flush_to_the_end`] has left. Never returns.
    pub async fn keep_flushing(&self) -> ! {
        loop {
            self.needs_flush.notified().await;
            while !self.lock().flush() {
                self.ready(true).await;
            }
        }
    }
}

/// # Sending
impl LockedStream<'_> {
    /// Takes at most [`MAX_RECORD`] bytes, which go out with the next flush.
    #[inline]
    pub fn write(&mut self, parts: [&[u8]; 2]) {
        let state = &mut *self.state;
        state.sender.write(parts, state.receiver.received());
        state.held += parts[0].len() + parts[1].len();
    }

    /// Gives the kernel what it has room for, and returns whether that was everything.
    pub fn flush(&mut self) -> bool {
        let State { sender, receiver, carrier, held, .. } = &mut *self.state;
        sender.seal(receiver.received());
        let Some(carrier) = carrier.as_mut().filter(|carrier| !carrier.cannot_send) else { return false };
        match carrier.transmit(sender) {
            Ok(()) => {
                *held = 0;
                return true;
            }
            Err(error) if is_transient(&error) => {}
            Err(error) => {
                carrier.cannot_send = true;
                self.fail(&error);
            }
        }
        false
    }

    /// Flushes, and has the Transport see to what the kernel has no room for.
    pub fn flush_to_the_end(&mut self) {
        if !self.flush() {
            self.stream.needs_flush.notify_one();
        }
    }

    /// How many of the bytes that were written may not have reached the kernel even once.
    #[inline]
    pub fn held(&self) -> usize {
        self.state.held
    }

    #[inline]
    pub fn untransmitted(&self) -> usize {
        self.state.sender.untransmitted()
    }

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        self.state.sender.unacknowledged()
    }

    /// Takes an acknowledgement that has come by another way than this stream.
    pub fn acknowledge(&mut self, offset: u64) {
        self.state.sender.acknowledge(offset);
    }
}

/// # Receiving
impl LockedStream<'_> {
    /// Reads until `target` has `wanted` bytes or nothing more has arrived. Returns how many bytes it has.
    #[inline]
    pub fn read(&mut self, target: &mut [u8], wanted: usize) -> usize {
        let read_ahead = &mut self.state.read_ahead;
        let early = read_ahead.len().min(target.len());
        if early > 0 {
            read_ahead.read_exact(&mut target[..early]).expect("it holds that much");
        }
        early + self.receive(&mut target[early..], wanted.saturating_sub(early))
    }

    /// Reads ahead of the engine, until `limit` bytes are waiting for it. Returns whether they are.
    pub fn read_ahead(&mut self, limit: usize) -> bool {
        let mut piece = [0; 16 << 10];
        loop {
            let wanted = limit.saturating_sub(self.state.read_ahead.len()).min(piece.len());
            match self.receive(&mut piece[..wanted], wanted) {
                0 => return wanted == 0,
                len => self.state.read_ahead.extend(&piece[..len]),
            }
        }
    }

    /// Whether nothing more can be read until another connection is attached.
    pub fn has_ended(&self) -> bool {
        self.state.carrier.as_ref().is_none_or(|carrier| carrier.cannot_receive)
    }

    #[inline]
    fn receive(&mut self, target: &mut [u8], wanted: usize) -> usize {
        let State { sender, receiver, carrier, .. } = &mut *self.state;
        let Some(carrier) = carrier.as_mut().filter(|carrier| !carrier.cannot_receive) else { return 0 };
        let (len, result) = receiver.read(carrier, target, wanted);
        sender.acknowledge(receiver.acknowledged_by_peer);
        if std::mem::take(&mut receiver.owes_acknowledgement) {
            self.stream.owes_acknowledgement.notify_one();
        }
        if let Err(error) = result {
            carrier.cannot_receive = true;
            self.fail(&error);
        }
        len
    }
}

/// # The connection
impl LockedStream<'_> {
    pub fn position(&self) -> Position {
        let State { sender, receiver, carrier, generation, .. } = &*self.state;
        Position {
            sent: sender.end(),
            acknowledged: sender.acknowledged(),
            received: receiver.received(),
            bytes_read: receiver.bytes_read + carrier.as_ref().map_or(0, Carrier::overhead_read),
            generation: *generation,
        }
    }

    /// A future that ends when the connection may be ready. There is none while the connection is broken.
    pub fn watch(&mut self, for_room: bool) -> Option<BoxFuture<'static, ()>> {
        let State { carrier, receiver, .. } = &mut *self.state;
        let works = |carrier: &&mut Carrier| {
            if for_room { !carrier.cannot_send } else { !carrier.cannot_receive }
        };
        Some(carrier.as_mut().filter(works)?.ready(for_room, receiver.missing()))
    }

    /// How the connection has failed, if nobody has taken that yet.
    pub fn failure(&mut self) -> &mut Option<Ending> {
        &mut self.state.failure
    }

    /// Ignores failures until the next connection is attached.
    pub fn expect_replacement(&mut self) {
        (self.state.is_being_replaced, self.state.failure) = (true, None);
    }

    #[cold]
    fn fail(&mut self, error: &io::Error) {
        let ending = match error.kind() {
            ErrorKind::UnexpectedEof => Ending::Finished,
            ErrorKind::InvalidData => Ending::Damaged,
            _ if is_hangup(error) => Ending::HungUp,
            _ => Ending::Failed(error.to_string()),
        };
        if !self.state.is_being_replaced {
            self.state.failure = Some(ending);
            self.stream.has_failed.notify_one();
        }
    }
}

/// # Rails
///
/// A rail whose connection has been replaced is ignored.
impl LockedStream<'_> {
    pub fn is_striped_as(&mut self, striping: u64) -> bool {
        self.striped(striping).is_some()
    }

    /// Takes a rail, on which nothing is sent until it has been opened. `sent` then counts its bytes.
    pub fn add_rail(&mut self, id: RailId, Connection { stream, greeting, .. }: Connection, sent: Counter) {
        let reader = self.stream.reader;
        let Some(striped) = self.striped(id.striping) else { return };
        match Socket::new(stream, &greeting, reader) {
            Ok(socket) => striped.add_rail(id, socket, sent),
            Err(error) => self.fail(&error),
        }
        self.flush_to_the_end();
    }

    /// Notes that the peer has its end of a rail.
    pub fn open_rail(&mut self, id: RailId) {
        self.striped(id.striping).into_iter().for_each(|striped| striped.open_rail(id));
    }

    fn striped(&mut self, striping: u64) -> Option<&mut Striped> {
        self.state.carrier.as_mut()?.striped(striping)
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

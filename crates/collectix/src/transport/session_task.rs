//! What the Transport does for one open [`Session`]: it reads the control stream, and notices when a connection has
//! failed or gone silent.
//!
//! Silence is checked only after a packet has been sent, so an idle session wakes nobody. A rank that waits for a peer
//! probes it, and that is such a packet. The check then exchanges reports. The control connection is silent if the
//! report is not acknowledged. The data connection is silent if the peer has sent bytes that do not arrive.

use std::cell::Cell;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use actix::Recipient;
use collectix_core::connection::{Ending, SILENT_CHECKS};
use collectix_core::control::ControlMessage;
use futures::future::OptionFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::TransportEvent;
use super::control::{Packet, Session};
use super::directory::Directory;
use super::resumable::{ResumableStream, WINDOW};
use crate::codec;

/// A control stream is read at most two windows of this many bytes ahead of the Scheduler.
const READ_WINDOW: usize = 64 << 10;
/// A stream's failures are reported at most this often, in case every new connection fails at once.
const FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// What a session's task tells the Transport.
pub(crate) enum SessionEvent {
    Message(ControlMessage),
    Directory(Arc<Directory>),
    /// The peer has said goodbye. Some of its data may still be on its way.
    Goodbye,
    /// The peer has all that this rank sent before it said that it is closing.
    Drained,
    Ended(Ending),
}

pub(crate) struct SessionTask<R> {
    session: Arc<Session>,
    check_interval: Duration,
    scheduler: Recipient<TransportEvent>,
    report: R,
    /// How much the peer has said that it has sent on the data stream.
    peer_sent: Cell<u64>,
    has_said_goodbye: Cell<bool>,
    /// Notified when the peer says that it is closing, with or without a goodbye.
    is_closing: Notify,
}

impl<R: Fn(SessionEvent)> SessionTask<R> {
    pub fn new(
        session: Arc<Session>,
        check_interval: Duration,
        scheduler: Recipient<TransportEvent>,
        report: R,
    ) -> Self {
        let (peer_sent, has_said_goodbye, is_closing) = Default::default();
        Self { session, check_interval, scheduler, report, peer_sent, has_said_goodbye, is_closing }
    }

    /// Returns only when the session is over for good.
    pub async fn run(self) -> Ending {
        let data = OptionFuture::from(self.session.data.as_deref().map(|data| self.look_after(data)));
        tokio::select! {
            biased;
            ending = self.read_packets() => ending,
            ending = self.drain_for_closing_peer() => ending,
            ending = self.look_after(&self.session.control) => ending,
            Some(ending) = data => ending,
            never = self.check_for_silence() => never,
        }
    }

    async fn read_packets(&self) -> Ending {
        let (control, mut bytes) = (&self.session.control, Vec::new());
        let (mut window, mut acknowledgement) = (0, None);
        loop {
            // Mailboxes are unbounded, so each window ends with an event that the Scheduler must acknowledge. Only
            // the previous window's is awaited, so that probes are still answered while the Scheduler is busy.
            if window >= READ_WINDOW {
                window = 0;
                OptionFuture::from(acknowledgement.replace(self.scheduler.send(TransportEvent::Wake))).await;
            }
            let mut piece = [0; 512];
            let len = control.lock().read(&mut piece, 1);
            if len == 0 {
                control.ready(false).await;
                continue;
            }
            window += len;
            bytes.extend_from_slice(&piece[..len]);
            if let Err(ending) = self.take_packets(&mut bytes) {
                return ending;
            }
        }
    }

    /// Handles the whole packets at the front of `bytes`, and removes them.
    fn take_packets(&self, bytes: &mut Vec<u8>) -> Result<(), Ending> {
        let mut rest = &bytes[..];
        loop {
            match codec::decode(&mut rest) {
                Ok(packet) => self.handle_packet(packet)?,
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                    return Err(Ending::Corrupt(error.to_string()));
                }
                Err(_) if rest.len() > codec::LIMIT => {
                    return Err(Ending::Corrupt("an oversized message".to_owned()));
                }
                Err(_) => break,
            }
        }
        if rest.len() < bytes.len() {
            *bytes = rest.to_vec();
        }
        Ok(())
    }

    fn handle_packet(&self, packet: Packet) -> Result<(), Ending> {
        match packet {
            Packet::Doorbell => self.wake_scheduler(),
            Packet::Message(message) => (self.report)(SessionEvent::Message(message)),
            Packet::Directory(directory) => (self.report)(SessionEvent::Directory(directory)),
            Packet::Report { sent, received, wants_answer } => {
                self.take_acknowledgement(received);
                self.expect_data(sent);
                if wants_answer {
                    self.session.send_report(false);
                }
            }
            Packet::Closing { sent, is_goodbye } => {
                self.expect_data(sent);
                if is_goodbye {
                    self.has_said_goodbye.set(true);
                    (self.report)(SessionEvent::Goodbye);
                }
                self.is_closing.notify_one();
            }
            Packet::Drained { is_goodbye: true } => return Err(Ending::Goodbye),
            Packet::Drained { is_goodbye: false } => (self.report)(SessionEvent::Drained),
            Packet::RailOpen(id) => self.session.data.iter().for_each(|data| data.lock().open_rail(id)),
        }
        Ok(())
    }

    fn take_acknowledgement(&self, offset: u64) {
        let Some(mut data) = self.session.data.as_deref().map(ResumableStream::lock) else { return };
        if data.unacknowledged() >= WINDOW {
            self.wake_scheduler();
        }
        data.acknowledge(offset);
    }

    fn expect_data(&self, sent: u64) {
        self.peer_sent.set(sent);
        if self.is_data_missing(1) {
            self.session.needs_check.notify_one();
        }
    }

    /// Reads up to `limit` bytes ahead of the engine. Returns whether it stopped short of that and of what the peer
    /// has sent, because nothing more has arrived.
    fn is_data_missing(&self, limit: usize) -> bool {
        let Some(mut data) = self.session.data.as_deref().map(ResumableStream::lock) else { return false };
        let before = data.position();
        let is_missing = before.received < self.peer_sent.get()
            && !data.read_ahead(limit)
            && data.position().received < self.peer_sent.get();
        // The Scheduler may be waiting for the socket that these bytes have just left.
        if data.position() != before {
            self.wake_scheduler();
        }
        is_missing
    }

    /// Reads what a closing peer has sent while the peer can still send it again, and then lets the peer go.
    async fn drain_for_closing_peer(&self) -> Ending {
        loop {
            self.is_closing.notified().await;
            let mut pause = Duration::from_millis(1);
            // The peer has no more than a window and a frame unacknowledged.
            while self.is_data_missing(2 * WINDOW) {
                self.session.needs_check.notify_one();
                // The engine may take the last bytes first, and then the socket never becomes ready.
                _ = timeout(
                    pause,
                    OptionFuture::from(self.session.data.as_ref().map(|data| data.ready(false))),
                )
                .await;
                pause = (2 * pause).min(self.check_interval);
            }
            let is_goodbye = self.has_said_goodbye.get();
            self.session.send_packet(&Packet::Drained { is_goodbye });
            if is_goodbye {
                return Ending::Goodbye;
            }
        }
    }

    /// Flushes a stream, acknowledges it on request, and reports its failures. Never returns.
    async fn look_after(&self, stream: &ResumableStream) -> Ending {
        let acknowledge = async {
            loop {
                stream.owes_acknowledgement.notified().await;
                self.session.send_report(false);
            }
        };
        tokio::select! {
            never = stream.keep_flushing() => never,
            never = self.report_failures(stream) => never,
            never = acknowledge => never,
        }
    }

    async fn report_failures(&self, stream: &ResumableStream) -> ! {
        let mut not_before = Instant::now();
        loop {
            stream.has_failed.notified().await;
            if Instant::now() < not_before {
                sleep_until(not_before).await;
            }
            let failure = stream.lock().failure().take();
            if let Some(ending) = failure {
                (self.report)(SessionEvent::Ended(ending));
                not_before = Instant::now() + FAILURE_PAUSE;
            }
        }
    }

    async fn check_for_silence(&self) -> ! {
        let Session { control, needs_check, .. } = &*self.session;
        loop {
            needs_check.notified().await;
            sleep(self.check_interval).await;
            self.session.send_report(true);
            let report_end = control.lock().position().sent;
            // For each stream: how far it has got, if it is being waited for.
            let awaited = || {
                let (control, is_missing) = (control.lock().position(), self.is_data_missing(1));
                let data = self.session.data_position();
                [
                    (control.acknowledged < report_end).then_some((control.generation, control.acknowledged)),
                    is_missing.then_some((control.generation + data.generation, data.bytes_read)),
                ]
            };
            let (mut before, mut still_checks) = (awaited(), 0);
            while before != [None, None] {
                sleep(self.check_interval).await;
                let now = awaited();
                let is_still = now.iter().zip(&before).any(|(now, before)| now.is_some() && now == before);
                (before, still_checks) = (now, if is_still { still_checks + 1 } else { 0 });
                if still_checks >= SILENT_CHECKS {
                    (self.report)(SessionEvent::Ended(Ending::Silent));
                }
            }
        }
    }

    fn wake_scheduler(&self) {
        self.scheduler.do_send(TransportEvent::Wake);
    }
}

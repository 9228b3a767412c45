//! The control connection between two processes. It is a TCP connection, whatever link carries their frames.
//!
//! A rank learns of a peer's death when this connection ends. Any thread writes to it directly, so the news of
//! a fault has reached the kernel before the program hears of the fault and can exit.

use std::io;
use std::sync::Arc;

use collectix_core::control::ControlMessage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, BufReader, Take};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

use super::ControlChannel;
use super::directory::Directory;
use super::stream::{MaybeTlsStream, append_encrypted};
use crate::codec;
use crate::net::tls::TlsSession;

/// What travels on a control connection.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    Message(ControlMessage),
    Doorbell,
    Directory(Arc<Directory>),
    Goodbye,
}

pub(crate) struct ControlWriter {
    socket: OwnedWriteHalf,
    session: Option<Arc<TlsSession>>,
    backlog: Mutex<Vec<u8>>,
    has_backlog: Notify,
}

pub(crate) struct ControlReader(Take<BufReader<MaybeTlsStream<OwnedReadHalf>>>);

pub(crate) fn split(
    MaybeTlsStream { socket, session }: MaybeTlsStream,
) -> (Arc<ControlWriter>, ControlReader) {
    let (reader, socket) = socket.into_split();
    let reader = MaybeTlsStream { socket: reader, session: session.clone() };
    let writer = ControlWriter { socket, session, backlog: Mutex::default(), has_backlog: Notify::new() };
    (Arc::new(writer), ControlReader(BufReader::with_capacity(256, reader).take(u64::MAX)))
}

impl ControlReader {
    pub fn bytes_read(&self) -> u64 {
        u64::MAX - self.0.limit()
    }

    /// Waits for the first byte or for the end of the connection, and returns whether it was the end.
    pub async fn has_ended(&mut self) -> bool {
        !matches!(self.0.get_mut().get_mut().socket.peek(&mut [0]).await, Ok(1))
    }

    pub async fn next(&mut self) -> io::Result<Packet> {
        codec::read(&mut self.0, codec::LIMIT).await
    }
}

impl ControlWriter {
    pub fn send_packet(&self, message: &Packet) {
        let mut backlog = self.backlog.lock();
        // A peer this far behind is not reading, and its own deadlines will tell it so.
        if backlog.len() < codec::LIMIT {
            append_encrypted(self.session.as_deref(), &codec::encode(message), &mut backlog);
        }
        if !self.write(&mut backlog) {
            self.has_backlog.notify_one();
        }
    }

    /// Writes what the kernel had no room for. Never returns.
    pub async fn drain_backlog(&self) -> ! {
        loop {
            self.has_backlog.notified().await;
            while self.socket.writable().await.is_ok() && !self.write(&mut self.backlog.lock()) {}
        }
    }

    /// Returns whether nothing is left to write.
    fn write(&self, backlog: &mut Vec<u8>) -> bool {
        match self.socket.try_write(backlog) {
            Ok(sent) => drop(backlog.drain(..sent)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // The reader sees the same failure, and reports it.
            Err(_) => backlog.clear(),
        }
        backlog.is_empty()
    }
}

impl ControlChannel for ControlWriter {
    fn send(&self, message: ControlMessage) {
        self.send_packet(&Packet::Message(message));
    }

    fn ring_doorbell(&self) {
        self.send_packet(&Packet::Doorbell);
    }

    fn say_goodbye(&self) {
        self.send_packet(&Packet::Goodbye);
    }
}

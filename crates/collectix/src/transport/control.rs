//! The line between two processes: a TCP connection of its own, whatever carries their frames.
//!
//! Its end is how a peer's death is seen. Any thread writes to it directly, so that a fault has
//! reached the kernel before the program that is told of it can exit.

use std::io;
use std::sync::Arc;

use collectix_core::control::ControlMessage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, BufReader, Take};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

use super::ControlChannel;
use super::conduit::{Conduit, seal};
use crate::bootstrap::Directory;
use crate::codec;
use crate::net::tls::Session;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    ControlMessage(ControlMessage),
    Bell,
    Directory(Arc<Directory>),
    Farewell,
}

pub(crate) struct ControlLine {
    socket: OwnedWriteHalf,
    session: Option<Arc<Session>>,
    backlog: Mutex<Vec<u8>>,
    clogged: Notify,
}

pub(crate) struct ControlReader(Take<BufReader<Conduit<OwnedReadHalf>>>);

pub(crate) fn split(Conduit { socket, session }: Conduit) -> (Arc<ControlLine>, ControlReader) {
    let (reader, socket) = socket.into_split();
    let reader = Conduit { socket: reader, session: session.clone() };
    let line = ControlLine { socket, session, backlog: Mutex::default(), clogged: Notify::new() };
    (Arc::new(line), ControlReader(BufReader::with_capacity(256, reader).take(u64::MAX)))
}

impl ControlReader {
    pub fn bytes_read(&self) -> u64 {
        u64::MAX - self.0.limit()
    }

    pub async fn next(&mut self) -> io::Result<Control> {
        codec::read(&mut self.0, codec::LIMIT).await
    }
}

impl ControlLine {
    pub fn send_packet(&self, message: &Control) {
        let mut backlog = self.backlog.lock();
        // A peer this far behind is not reading, and its own deadlines will tell it so.
        if backlog.len() < codec::LIMIT {
            seal(self.session.as_deref(), &codec::encode(message), &mut backlog);
        }
        if !self.write(&mut backlog) {
            self.clogged.notify_one();
        }
    }

    /// Writes what the kernel had no room for. Never returns.
    pub async fn drain_backlog(&self) -> ! {
        loop {
            self.clogged.notified().await;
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

impl ControlChannel for ControlLine {
    fn send(&self, notice: ControlMessage) {
        self.send_packet(&Control::ControlMessage(notice));
    }

    fn ring_doorbell(&self) {
        self.send_packet(&Control::Bell);
    }

    fn say_goodbye(&self) {
        self.send_packet(&Control::Farewell);
    }
}

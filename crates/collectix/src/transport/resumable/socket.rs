//! One TCP connection under a resumable stream, which may be under TLS. No method blocks.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::sync::Arc;

use futures::future::BoxFuture;
use socket2::SockRef;
use tokio::io::Interest;

use super::readiness::OnDemandSocket;
use crate::net::tls::TlsSession;
use crate::platform::SendProgress;
use crate::platform::host::{SEND_FLAGS, push_last_packet, send_progress, set_low_water};
use crate::transport::stream::{MaybeTlsStream, append_encrypted};

/// Who reads a stream, which decides how its sockets are watched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// A task that waits for every byte.
    Transport,
    /// Whichever thread drives the engine.
    Engine,
}

pub(super) struct Socket {
    tcp: Tcp,
    tls: Option<Arc<TlsSession>>,
    /// Bytes that go out before any others: the end of the handshake, encrypted records, or what has been appended.
    backlog: Vec<u8>,
    backlog_sent: usize,
    /// How many bytes must arrive to make the socket readable.
    low_water: usize,
}

enum Tcp {
    Registered(Arc<tokio::net::TcpStream>),
    OnDemand(Arc<OnDemandSocket>),
}

impl Socket {
    /// `greeting` is sent first, outside any record.
    pub fn new(
        MaybeTlsStream { socket, session }: MaybeTlsStream,
        greeting: &[u8],
        reader: Reader,
    ) -> io::Result<Self> {
        let tcp = match reader {
            Reader::Transport => Tcp::Registered(Arc::new(socket)),
            Reader::Engine => Tcp::OnDemand(OnDemandSocket::new(socket.into_std()?)),
        };
        let mut backlog = Vec::new();
        append_encrypted(session.as_deref(), greeting, &mut backlog);
        Ok(Self { tcp, tls: session, backlog, backlog_sent: 0, low_water: 1 })
    }

    /// Writes what an earlier write has left over. It is an error of kind `WouldBlock` if some is still left.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.backlog_sent < self.backlog.len() {
            self.backlog_sent += self.tcp.write([&self.backlog[self.backlog_sent..], &[]])?;
        }
        self.backlog.clear();
        self.backlog_sent = 0;
        Ok(())
    }

    /// Has the kernel send the end of what has been written, without waiting for more.
    pub fn push(&self) {
        if let Tcp::OnDemand(socket) = &self.tcp {
            push_last_packet(&socket.stream);
        }
    }

    /// Takes bytes that go out with the next flush.
    pub fn append(&mut self, bytes: &[u8]) {
        append_encrypted(self.tls.as_deref(), bytes, &mut self.backlog);
    }

    /// How many bytes have been put aside since the last flush that left none.
    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn send_progress(&self) -> Option<SendProgress> {
        let Tcp::OnDemand(socket) = &self.tcp else { return None };
        send_progress(&socket.stream)
    }

    /// Takes the front of `parts`, and returns how many bytes that is. The socket must have been flushed.
    pub fn write(&mut self, parts: [&[u8]; 2]) -> io::Result<usize> {
        let Some(tls) = &self.tls else { return self.tcp.write(parts) };
        tls.encrypt(parts[0], &mut self.backlog);
        Ok(parts[0].len())
    }

    /// A future that ends when the socket may have room, or may have `missing` more bytes to read.
    pub fn ready(&mut self, for_room: bool, missing: usize) -> BoxFuture<'static, ()> {
        let interest = if for_room { Interest::WRITABLE } else { Interest::READABLE };
        match &self.tcp {
            Tcp::Registered(socket) => {
                let socket = Arc::clone(socket);
                Box::pin(async move { _ = socket.ready(interest).await })
            }
            Tcp::OnDemand(socket) => {
                // The rest of a record is sure to come, so a slow link need not wake this rank for every packet.
                let low_water = if self.tls.is_some() { 1 } else { missing.max(1) };
                if !for_room && std::mem::replace(&mut self.low_water, low_water) != low_water {
                    set_low_water(&socket.stream, low_water as u32);
                }
                Box::pin(Arc::clone(socket).ready(interest))
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match &self.tls {
            Some(tls) => read_encrypted(&self.tcp, tls, target),
            None => self.tcp.read(target),
        }
    }

    fn read_vectored(&mut self, targets: &mut [IoSliceMut]) -> io::Result<usize> {
        match (&self.tcp, &self.tls) {
            (Tcp::OnDemand(socket), None) => (&socket.stream).read_vectored(targets),
            _ => self.read(&mut targets[0]),
        }
    }
}

impl Tcp {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Registered(socket) => socket.try_read(target),
            Self::OnDemand(socket) => (&socket.stream).read(target),
        }
    }

    fn write(&self, parts: [&[u8]; 2]) -> io::Result<usize> {
        match (self, parts) {
            (Self::Registered(socket), [first, _]) => socket.try_write(first),
            (Self::OnDemand(socket), [only, []]) => {
                SockRef::from(&socket.stream).send_with_flags(only, SEND_FLAGS)
            }
            (Self::OnDemand(socket), _) => {
                SockRef::from(&socket.stream).send_vectored_with_flags(&parts.map(IoSlice::new), SEND_FLAGS)
            }
        }
    }
}

/// Either fills `target` or empties the session. Only the socket can wake a rank, so a rank must never
/// sleep while the session holds plain text.
#[cold]
fn read_encrypted(tcp: &Tcp, session: &TlsSession, target: &mut [u8]) -> io::Result<usize> {
    let (mut filled, mut chunk) = (session.read(target), [0; 64 << 10]);
    while filled < target.len() {
        match tcp.read(&mut chunk) {
            Ok(len @ 1..) => session.decrypt(&chunk[..len])?,
            ended if filled == 0 => return ended,
            // A socket reports a reset only once, and from then on looks as if it had been closed in order.
            Err(error) if !super::is_transient(&error) => return Err(error),
            _ => break,
        }
        filled += session.read(&mut target[filled..]);
    }
    Ok(filled)
}

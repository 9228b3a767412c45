//! Frames over a non-blocking socket.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix_core::frame::{Corrupt, GRAIN, Header};
use collectix_core::link::{Arrival, copy_units};
use socket2::SockRef;
use tokio::io::Interest;

use super::socket::DataSocket;
use crate::net::tls::TlsSession;
use crate::platform::host::{SEND_FLAGS, set_low_water};
use crate::transport::stream::{MaybeTlsStream, append_encrypted};
use crate::transport::{Link, Wake};

/// Long enough to make a system call cheap, and short enough to be reduced from the cache.
const SEGMENT: usize = 256 << 10;
/// Frames are gathered into one write up to this size, and headers are read this far ahead.
const SMALL: usize = 16 << 10;
/// A peer that has gone may leave its socket open. After so long with nothing from it, no more is expected.
const LINGER: Duration = Duration::from_secs(5);

pub(crate) struct TcpLink {
    socket: Arc<DataSocket>,
    session: Option<Arc<TlsSession>>,
    /// Under TLS, how many bytes of plain text have entered the backlog since it was last empty.
    plain_backlog: usize,
    /// Frames, or the ends of frames, that the kernel has not taken.
    backlog: Vec<u8>,
    backlog_sent: usize,
    /// Received bytes lie at `start..end`.
    inbox: Vec<u8>,
    start: usize,
    end: usize,
    head: Option<Arrival>,
    /// The socket's low-water mark: how many bytes must arrive to wake this rank.
    low_water: usize,
    cannot_send: bool,
    cannot_receive: bool,
    /// Once the peer has gone, the time since which nothing has arrived.
    quiet_since: Option<Instant>,
}

impl TcpLink {
    pub fn new(MaybeTlsStream { socket, session }: MaybeTlsStream) -> io::Result<Self> {
        Ok(Self {
            socket: DataSocket::new(socket.into_std()?),
            session,
            plain_backlog: 0,
            backlog: Vec::new(),
            backlog_sent: 0,
            inbox: vec![0; SMALL],
            start: 0,
            end: 0,
            head: None,
            low_water: 1,
            cannot_send: false,
            cannot_receive: false,
            quiet_since: None,
        })
    }

    /// Writes the backlog and then `frame`, and keeps what the kernel has no room for.
    fn write(&mut self, frame: [&[u8]; 2]) {
        let backlog = &self.backlog[self.backlog_sent..];
        let socket = SockRef::from(&self.socket.stream);
        let result = match frame {
            [[], []] => socket.send_with_flags(backlog, SEND_FLAGS),
            _ => {
                socket.send_vectored_with_flags(&[backlog, frame[0], frame[1]].map(IoSlice::new), SEND_FLAGS)
            }
        };
        let mut sent = result.unwrap_or_else(|error| {
            self.cannot_send |= !is_transient(&error);
            0
        });
        if sent < backlog.len() {
            self.backlog_sent += std::mem::take(&mut sent);
        } else {
            sent -= backlog.len();
            (self.backlog_sent, self.plain_backlog) = (0, 0);
            self.backlog.clear();
        }
        for part in frame {
            self.backlog.extend_from_slice(&part[sent.min(part.len())..]);
            sent = sent.saturating_sub(part.len());
        }
    }

    /// Reads until the inbox holds `wanted` bytes, if they have arrived, and up to `ahead` more.
    fn fill(&mut self, wanted: usize, ahead: usize) {
        let held = self.end - self.start;
        if held >= wanted {
            return;
        }
        if held < SMALL || self.start + wanted + ahead > self.inbox.len() {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, held);
        }
        let limit = self.start + wanted + ahead;
        if self.inbox.len() < limit {
            self.inbox.resize(limit, 0);
        }
        let target = &mut self.inbox[self.end..limit];
        let result = match &self.session {
            Some(session) => read_encrypted(&self.socket.stream, session, target),
            None => (&self.socket.stream).read(target),
        };
        self.end += self.received(result);
    }

    fn received(&mut self, result: io::Result<usize>) -> usize {
        self.cannot_receive |= result.as_ref().map_or_else(|error| !is_transient(error), |&len| len == 0);
        let len = result.unwrap_or(0);
        self.quiet_since.take_if(|_| len > 0);
        len
    }

    fn advance_head(&mut self, bytes: usize) {
        if let Some(head) = &mut self.head {
            head.remaining -= bytes;
            if head.remaining == 0 {
                self.head = None;
            }
        }
    }
}

impl collectix_core::link::Link for TcpLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        let is_full = self.backlog.len() >= SMALL && self.flush() > 0;
        (!is_full && !self.cannot_send).then_some(wanted.min(SEGMENT))
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        if payload.len() < SMALL || self.session.is_some() {
            append_encrypted(self.session.as_deref(), header.as_bytes(), &mut self.backlog);
            append_encrypted(self.session.as_deref(), payload, &mut self.backlog);
            self.plain_backlog += Header::SIZE + payload.len();
        } else {
            self.write([header.as_bytes(), payload]);
        }
    }

    fn flush(&mut self) -> usize {
        if !self.backlog.is_empty() && !self.cannot_send {
            self.write([&[], &[]]);
        }
        if self.session.is_some() { self.plain_backlog } else { self.backlog.len() - self.backlog_sent }
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if self.head.is_none() {
            self.fill(Header::SIZE, SMALL - Header::SIZE);
            if let Some(bytes) = self.inbox[self.start..self.end].first_chunk() {
                let header = Header::decode(bytes)?;
                self.start += Header::SIZE;
                self.head = Some(Arrival { header, remaining: header.len as usize });
            }
        }
        Ok(self.head)
    }

    fn payload(&mut self) -> &[u8] {
        let remaining = self.head.map_or(0, |head| head.remaining);
        self.fill(remaining, Header::SIZE);
        &self.inbox[self.start..self.end.min(self.start + remaining)]
    }

    fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        self.advance_head(bytes);
    }

    /// Has the kernel copy straight into `target`.
    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        let remaining = self.head.map_or(0, |head| head.remaining);
        let (held, len) = (self.end - self.start, target.len().min(remaining));
        if len <= held.max(GRAIN) || self.session.is_some() {
            self.fill(len, Header::SIZE);
            let landed = copy_units(&self.inbox[self.start..self.end], &mut target[..len], unit);
            self.consume(landed);
            return landed;
        }
        target[..held].copy_from_slice(&self.inbox[self.start..self.end]);
        let mut buffers = [&mut target[held..len], &mut self.inbox[..Header::SIZE]].map(IoSliceMut::new);
        let result = (&self.socket.stream).read_vectored(&mut buffers);
        let total = held + self.received(result);
        let landed = total.min(len) & !(unit - 1);
        (self.start, self.end) = (0, total - landed);
        if total < len {
            // The front of an element waits in the inbox for the rest.
            self.inbox[..self.end].copy_from_slice(&target[landed..total]);
        }
        self.advance_head(landed);
        landed
    }

    fn is_settled(&mut self) -> bool {
        self.cannot_receive || self.quiet_since.get_or_insert_with(Instant::now).elapsed() >= LINGER
    }
}

impl Link for TcpLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        // The rest of a frame is sure to come, so a slow link need not wake this rank for every packet.
        let missing = self.head.filter(|_| self.session.is_none()).map_or(0, |head| head.remaining);
        let low_water = missing.saturating_sub(self.end - self.start).clamp(1, SEGMENT);
        if !for_room && std::mem::replace(&mut self.low_water, low_water) != low_water {
            set_low_water(&self.socket.stream, low_water as u32);
        }
        let (is_broken, interest) = match for_room {
            true => (self.cannot_send, Interest::WRITABLE),
            false => (self.cannot_receive, Interest::READABLE),
        };
        if is_broken { Wake::Broken } else { Wake::Ready(Box::pin(Arc::clone(&self.socket).ready(interest))) }
    }
}

/// Either fills `target` or empties the session. Only the socket can wake a rank, so a rank must never
/// sleep while the session holds plain text.
#[cold]
fn read_encrypted(mut socket: &TcpStream, session: &TlsSession, target: &mut [u8]) -> io::Result<usize> {
    let (mut filled, mut chunk) = (session.read(target), [0; 4 * SMALL]);
    while filled < target.len() {
        match socket.read(&mut chunk) {
            Ok(len @ 1..) => session.decrypt(&chunk[..len])?,
            ended if filled == 0 => return ended,
            _ => break,
        }
        filled += session.read(&mut target[filled..]);
    }
    Ok(filled)
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use collectix_core::link::Link;

    use super::*;
    use crate::fuzz::{RUNTIME, socket_pair};

    #[test]
    fn a_socket_that_is_left_open_settles_once_it_has_long_been_quiet() {
        let (mut peer, socket) = RUNTIME.with(|runtime| runtime.block_on(async { socket_pair() }));
        let mut link = TcpLink::new(MaybeTlsStream { socket, session: None }).unwrap();
        assert!(!link.is_settled());
        link.quiet_since = link.quiet_since.map(|since| since - LINGER);
        assert!(link.is_settled());

        peer.write_all(&[0; Header::SIZE]).unwrap();
        while link.peek().unwrap().is_none() {}
        assert!(!link.is_settled());
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_sleeper_is_woken_by_the_end_of_a_frame_and_then_by_any_header() {
        use collectix_core::frame::{GroupId, Kind};
        use collectix_core::signature::{Method, Signature};

        fn wakes_within(link: &mut TcpLink, millis: u64) -> bool {
            let Wake::Ready(ready) = crate::transport::Link::watch(link, false) else { panic!("it broke") };
            let wait = async { tokio::time::timeout(Duration::from_millis(millis), ready).await.is_ok() };
            RUNTIME.with(|runtime| runtime.block_on(wait))
        }

        let (mut peer, socket) = RUNTIME.with(|runtime| runtime.block_on(async { socket_pair() }));
        let mut link = TcpLink::new(MaybeTlsStream { socket, session: None }).unwrap();
        let empty = Header::new(Kind::Data, GroupId::WORLD, 0, Signature::bare(Method::Barrier));
        peer.write_all(Header { len: 1000, ..empty }.as_bytes()).unwrap();
        while link.peek().unwrap().is_none() {}

        peer.write_all(&[0; 999]).unwrap();
        assert!(!wakes_within(&mut link, 50));
        peer.write_all(&[0]).unwrap();
        assert!(wakes_within(&mut link, 30_000));
        assert_eq!(link.payload().len(), 1000);
        link.consume(1000);

        peer.write_all(empty.as_bytes()).unwrap();
        assert!(wakes_within(&mut link, 30_000));
    }
}

//! A TCP connection between ranks, which may be under TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::net::tls::{Credentials, Session};

const CHUNK: usize = 4096;

/// It reads plain text. `S` is the whole socket, or its reading half.
pub(crate) struct Conduit<S = TcpStream> {
    pub socket: S,
    pub session: Option<Arc<Session>>,
}

impl Conduit {
    /// Makes the TLS handshake, if there are credentials.
    pub async fn open(socket: TcpStream, tls: Option<&Credentials>, is_dialler: bool) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let session = tls.map(|tls| tls.session(is_dialler).map(Arc::new)).transpose()?;
        let mut this = Self { socket, session: session.clone() };
        let Some(session) = session else { return Ok(this) };
        let mut chunk = vec![0; CHUNK];
        this.send(&[]).await?;
        while session.is_handshaking() {
            let opened = match this.socket.read(&mut chunk).await? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                len => session.open(&chunk[..len]),
            };
            // After an error too, so that the other end learns the reason.
            let sent = this.send(&[]).await;
            opened.and(sent)?;
        }
        Ok(this)
    }

    pub async fn send(&mut self, plain: &[u8]) -> io::Result<()> {
        let mut wire = Vec::new();
        seal(self.session.as_deref(), plain, &mut wire);
        self.socket.write_all(&wire).await
    }
}

/// Appends what stands for `plain` on the wire.
#[inline]
pub(crate) fn seal(session: Option<&Session>, plain: &[u8], wire: &mut Vec<u8>) {
    match session {
        Some(session) => session.seal(plain, wire),
        None => wire.extend_from_slice(plain),
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Conduit<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        target: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { socket, session } = &mut *self;
        let Some(session) = session else { return Pin::new(socket).poll_read(context, target) };
        loop {
            let len = session.read(target.initialize_unfilled());
            if len > 0 || target.remaining() == 0 {
                target.advance(len);
                return Poll::Ready(Ok(()));
            }
            let mut chunk = [0; CHUNK];
            let mut chunk = ReadBuf::new(&mut chunk);
            ready!(Pin::new(&mut *socket).poll_read(context, &mut chunk))?;
            if chunk.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            session.open(chunk.filled())?;
        }
    }
}

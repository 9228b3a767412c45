//! A TCP connection between ranks, which may be under TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::net::tls::{TlsConfig, TlsSession};
use crate::platform::host;

const CHUNK: usize = 4096;
/// The kernel probes a connection that has been idle for this long, so that no firewall or NAT forgets it.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// Reading from it yields plain text.
pub(crate) struct MaybeTlsStream {
    pub socket: TcpStream,
    pub session: Option<Arc<TlsSession>>,
}

impl MaybeTlsStream {
    /// Makes the TLS handshake, if TLS is configured.
    pub async fn open(socket: TcpStream, tls: Option<&TlsConfig>, is_dialler: bool) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        if socket.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback()) {
            host::skip_pacing(&socket);
        }
        let session = tls.map(|tls| tls.session(is_dialler).map(Arc::new)).transpose()?;
        let mut this = Self { socket, session: session.clone() };
        let Some(session) = session else { return Ok(this) };
        let mut chunk = vec![0; CHUNK];
        this.send(&[]).await?;
        while session.is_handshaking() {
            let decrypted = match this.socket.read(&mut chunk).await? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                len => session.decrypt(&chunk[..len]),
            };
            // This is sent after an error too, so that the other end learns the reason.
            let sent = this.send(&[]).await;
            decrypted.and(sent)?;
        }
        Ok(this)
    }

    pub async fn send(&mut self, plain: &[u8]) -> io::Result<()> {
        let mut wire = Vec::new();
        append_encrypted(self.session.as_deref(), plain, &mut wire);
        self.socket.write_all(&wire).await
    }
}

/// Appends `plain` to `wire`, encrypted if there is a TLS session.
#[inline]
pub(crate) fn append_encrypted(session: Option<&TlsSession>, plain: &[u8], wire: &mut Vec<u8>) {
    match session {
        Some(session) => session.encrypt(plain, wire),
        None => wire.extend_from_slice(plain),
    }
}

impl AsyncRead for MaybeTlsStream {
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
            session.decrypt(chunk.filled())?;
        }
    }
}

//! Proves that both ends of a new connection belong to one job and run one version.
//!
//! Each end sends a fresh challenge, and answers the other's with a MAC. Making the MAC takes the job's secret
//! and the acceptor's key, and reveals neither. So a dialler also knows that it has reached the right process.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};

use super::stream::MaybeTlsStream;
use crate::codec;
use crate::net::tls::TlsConfig;
use crate::platform::fork;
use crate::secret::{self, Mac, Nonce, Secret};

/// Opens every connection. The last byte is the version of everything that follows.
pub(crate) const PREAMBLE: [u8; 8] = *b"cllctx\0\x02";
const MESSAGE_LIMIT: usize = 1024;
/// How far ahead of the next each of a peer's addresses is tried.
const HEAD_START: Duration = Duration::from_millis(100);
/// How long the other addresses have, once one has said that nothing listens.
const GRACE_AFTER_REFUSAL: Duration = Duration::from_millis(400);

/// What the members of a job prove themselves with.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobCredentials {
    pub secret: Secret,
    pub tls: Option<TlsConfig>,
}

/// Authenticates either end of the connections that one rank accepts.
pub(crate) struct Authenticator {
    secret: Secret,
    tls: Option<TlsConfig>,
}

/// A connection whose acceptor has proved who it is. The dialler has yet to do so.
pub(crate) struct AuthenticatedStream {
    stream: MaybeTlsStream,
    secret: Secret,
    challenges: [Nonce; 2],
}

impl JobCredentials {
    /// `key` is the acceptor's key in the directory.
    pub fn for_acceptor(&self, key: u64) -> Authenticator {
        Authenticator { secret: self.secret.derive(&key.to_le_bytes()), tls: self.tls.clone() }
    }
}

impl Authenticator {
    /// Tries the addresses side by side, and returns the first connection on which the rank proves who it is.
    pub async fn dial(&self, addresses: &[SocketAddr]) -> io::Result<AuthenticatedStream> {
        let attempt = async |(index, &address): (u32, &SocketAddr)| {
            if index > 0 {
                sleep(index * HEAD_START).await;
            }
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{address}: {error}"));
            self.dial_at(address).await.map_err(named)
        };
        let mut attempts: FuturesUnordered<_> = (0..).zip(addresses).map(attempt).collect();
        let (mut failure, mut deadline) = (None, None);
        while let Some(outcome) = match deadline {
            Some(deadline) => timeout_at(deadline, attempts.next()).await.unwrap_or(None),
            None => attempts.next().await,
        } {
            match outcome {
                Ok(answered) => return Ok(answered),
                // In both cases something has answered, so the rest are not awaited for long.
                Err(error) if deadline.is_none() && (is_refusal(&error) || is_hangup(&error)) => {
                    (failure, deadline) = (Some(error), Some(Instant::now() + GRACE_AFTER_REFUSAL));
                }
                Err(error) if is_hangup(&error) => failure = Some(error),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.unwrap_or_else(|| io::Error::other("it has no address")))
    }

    async fn dial_at(&self, address: SocketAddr) -> io::Result<AuthenticatedStream> {
        let socket = TcpStream::connect(address).await?;
        fork::withhold(&socket);
        // A socket that dials a free port on its own machine may be given that very port, and connect to itself.
        if socket.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let mut stream = MaybeTlsStream::open(socket, self.tls.as_ref(), true).await?;
        let ours = secret::nonce()?;
        send_with_preamble(&mut stream, &ours).await?;
        let (theirs, mac): (Nonce, Mac) = read_after_preamble(&mut stream).await?;
        let challenges = [ours, theirs];
        if !self.secret.verify(&mac, "acceptor", &challenges) {
            return Err(wrong_peer());
        }
        Ok(AuthenticatedStream { stream, secret: self.secret.clone(), challenges })
    }

    /// Returns the dialler's hello, once the dialler has proved that it belongs to the job.
    pub async fn accept<T: Serialize + DeserializeOwned>(
        &self,
        socket: TcpStream,
    ) -> io::Result<(MaybeTlsStream, T)> {
        let mut stream = MaybeTlsStream::open(socket, self.tls.as_ref(), false).await?;
        let challenges: [Nonce; 2] = [read_after_preamble(&mut stream).await?, secret::nonce()?];
        send_with_preamble(&mut stream, &(challenges[1], self.secret.sign("acceptor", &challenges))).await?;
        let (hello, mac): (T, Mac) = codec::read(&mut stream, MESSAGE_LIMIT).await?;
        if !self.secret.verify(&mac, "dialler", &(challenges, &hello)) {
            return Err(wrong_peer());
        }
        Ok((stream, hello))
    }
}

impl AuthenticatedStream {
    pub async fn send_hello(mut self, hello: &impl Serialize) -> io::Result<MaybeTlsStream> {
        let mac = self.secret.sign("dialler", &(self.challenges, hello));
        self.stream.send(&codec::encode(&(hello, mac))).await?;
        Ok(self.stream)
    }
}

async fn send_with_preamble(stream: &mut MaybeTlsStream, message: &impl Serialize) -> io::Result<()> {
    stream.send(&[&PREAMBLE[..], &codec::encode(message)].concat()).await
}

async fn read_after_preamble<T: DeserializeOwned>(stream: &mut MaybeTlsStream) -> io::Result<T> {
    let mut preamble = [0; PREAMBLE.len()];
    stream.read_exact(&mut preamble).await?;
    if preamble != PREAMBLE {
        return Err(wrong_peer());
    }
    codec::read(stream, MESSAGE_LIMIT).await
}

fn wrong_peer() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "something other than the rank answers there")
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ConnectionRefused
}

/// Whether the other end closed the connection, as opposed to the network losing it.
pub(crate) fn is_hangup(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    fn pass(token: &str, key: u64) -> Authenticator {
        JobCredentials { secret: Secret::default().derive(token.as_bytes()), tls: None }.for_acceptor(key)
    }

    async fn listener() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    async fn answer(listener: &TcpListener, pass: Authenticator) -> Option<u8> {
        pass.accept(listener.accept().await.unwrap().0).await.ok().map(|(_, hello)| hello)
    }

    async fn call(addresses: &[SocketAddr], pass: Authenticator) -> io::Result<MaybeTlsStream> {
        pass.dial(addresses).await?.send_hello(&7_u8).await
    }

    #[tokio::test]
    async fn both_the_token_and_the_key_must_match() {
        let (listener, address) = listener().await;
        for (dialler, is_let_in) in [(pass("a", 1), true), (pass("b", 1), false), (pass("a", 2), false)] {
            let addresses = [address];
            let (heard, called) = tokio::join!(answer(&listener, pass("a", 1)), call(&addresses, dialler));
            assert_eq!((heard, called.is_ok()), (is_let_in.then_some(7), is_let_in));
        }
    }

    #[tokio::test]
    async fn a_recorded_dial_cannot_be_played_again() {
        let ((rank, rank_address), (relay, relay_address)) = (listener().await, listener().await);
        let record = async {
            let (mut from_dialler, mut to_dialler) = relay.accept().await.unwrap().0.into_split();
            let (mut from_rank, mut to_rank) = TcpStream::connect(rank_address).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_rank, &mut to_dialler).await });
            let mut recorded = Vec::new();
            while let Ok(byte) = from_dialler.read_u8().await {
                recorded.push(byte);
                to_rank.write_u8(byte).await.unwrap();
            }
            recorded
        };
        let dial = async { drop(call(&[relay_address], pass("a", 1)).await.unwrap()) };
        let (heard, recorded, ()) = tokio::join!(answer(&rank, pass("a", 1)), record, dial);
        assert_eq!(heard, Some(7));

        let mut replay = TcpStream::connect(rank_address).await.unwrap();
        replay.write_all(&recorded).await.unwrap();
        assert_eq!(answer(&rank, pass("a", 1)).await, None);
    }

    #[tokio::test]
    async fn addresses_that_are_silent_or_lead_to_another_rank_are_passed_over() {
        let (silent, other, wanted) = (listener().await, listener().await, listener().await);
        let addresses = [silent.1, other.1, wanted.1];
        let (by_other, by_wanted, called) = tokio::join!(
            answer(&other.0, pass("a", 2)),
            answer(&wanted.0, pass("a", 1)),
            call(&addresses, pass("a", 1))
        );
        assert_eq!(
            (by_other, by_wanted, called.unwrap().socket.peer_addr().unwrap()),
            (None, Some(7), wanted.1)
        );
    }
}

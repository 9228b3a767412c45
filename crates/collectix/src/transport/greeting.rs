//! How both ends of a new connection show that they are of one job and one version.
//!
//! Each sends a fresh challenge, and answers the other's with a seal. That takes the job's secret and the
//! acceptor's key, and reveals neither. So a dialler also knows that it has reached the very process it wants.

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

use super::conduit::Conduit;
use crate::codec;
use crate::net::tls::Credentials;
use crate::platform::fork;
use crate::secret::{self, Nonce, Seal, Secret};

/// Opens every connection. The last byte is the version of everything that follows.
pub(crate) const PREAMBLE: [u8; 8] = *b"cllctx\0\x01";
const MESSAGE_LIMIT: usize = 256;
/// How far ahead of the next each of a peer's addresses is tried.
const HEAD_START: Duration = Duration::from_millis(100);
/// How long the other addresses have, once one has said that nothing listens.
const SECOND_OPINION: Duration = Duration::from_millis(400);

/// What it takes to call one rank, or to answer as that rank.
#[derive(Clone)]
pub(crate) struct Pass {
    secret: Secret,
    tls: Option<Credentials>,
}

/// A connection whose acceptor has shown who it is.
pub(crate) struct Answered {
    conduit: Conduit,
    secret: Secret,
    challenges: [Nonce; 2],
}

impl Pass {
    pub fn new(job: &Secret, key: u64, tls: Option<Credentials>) -> Self {
        Self { secret: job.and(&key.to_le_bytes()), tls }
    }

    /// Tries the addresses side by side, and returns the first at which the rank answers. A refusal is the
    /// error only if that happens at none.
    pub async fn call(&self, addresses: &[SocketAddr]) -> io::Result<Answered> {
        let attempt = async |(index, &address): (u32, &SocketAddr)| {
            if index > 0 {
                sleep(index * HEAD_START).await;
            }
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{address}: {error}"));
            self.call_at(address).await.map_err(named)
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
                    (failure, deadline) = (Some(error), Some(Instant::now() + SECOND_OPINION));
                }
                Err(error) if is_hangup(&error) => failure = Some(error),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.unwrap_or_else(|| io::Error::other("it has no address")))
    }

    async fn call_at(&self, address: SocketAddr) -> io::Result<Answered> {
        let socket = TcpStream::connect(address).await?;
        fork::withhold(&socket);
        // A call to a free port of one's own machine is now and then given that port, and answers itself.
        if socket.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let mut conduit = Conduit::open(socket, self.tls.as_ref(), true).await?;
        let ours = secret::nonce()?;
        open_with(&mut conduit, &ours).await?;
        let (theirs, seal): (Nonce, Seal) = read_opening(&mut conduit).await?;
        let challenges = [ours, theirs];
        if !self.secret.made(&seal, "acceptor", &challenges) {
            return Err(stranger());
        }
        Ok(Answered { conduit, secret: self.secret.clone(), challenges })
    }

    /// Returns what the dialler has to say, once it has shown that it is of the job.
    pub async fn answer<T: Serialize + DeserializeOwned>(
        &self,
        socket: TcpStream,
    ) -> io::Result<(Conduit, T)> {
        let mut conduit = Conduit::open(socket, self.tls.as_ref(), false).await?;
        let challenges: [Nonce; 2] = [read_opening(&mut conduit).await?, secret::nonce()?];
        open_with(&mut conduit, &(challenges[1], self.secret.seal("acceptor", &challenges))).await?;
        let (greeting, seal): (T, Seal) = codec::read(&mut conduit, MESSAGE_LIMIT).await?;
        if !self.secret.made(&seal, "dialler", &(challenges, &greeting)) {
            return Err(stranger());
        }
        Ok((conduit, greeting))
    }
}

impl Answered {
    pub async fn greet(mut self, greeting: &impl Serialize) -> io::Result<Conduit> {
        let seal = self.secret.seal("dialler", &(self.challenges, greeting));
        self.conduit.send(&codec::encode(&(greeting, seal))).await?;
        Ok(self.conduit)
    }
}

async fn open_with(conduit: &mut Conduit, message: &impl Serialize) -> io::Result<()> {
    conduit.send(&[&PREAMBLE[..], &codec::encode(message)].concat()).await
}

async fn read_opening<T: DeserializeOwned>(conduit: &mut Conduit) -> io::Result<T> {
    let mut preamble = [0; PREAMBLE.len()];
    conduit.read_exact(&mut preamble).await?;
    if preamble != PREAMBLE {
        return Err(stranger());
    }
    codec::read(conduit, MESSAGE_LIMIT).await
}

fn stranger() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "something other than the rank answers there")
}

pub(crate) fn is_refusal(error: &io::Error) -> bool {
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

    fn pass(token: &str, key: u64) -> Pass {
        Pass::new(&Secret::default().and(token.as_bytes()), key, None)
    }

    async fn listener() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    async fn answer(listener: &TcpListener, pass: Pass) -> Option<u8> {
        pass.answer(listener.accept().await.unwrap().0).await.ok().map(|(_, greeting)| greeting)
    }

    async fn call(addresses: &[SocketAddr], pass: Pass) -> io::Result<Conduit> {
        pass.call(addresses).await?.greet(&7_u8).await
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
    async fn a_recorded_call_cannot_be_played_again() {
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

//! One connection to a store, ours or PyTorch's, with one query in flight at a time.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time;

use super::protocol::{self, ABSENT, CANCELLED, GREETING, NOT_ALLOWED, PRESENT, Query};

/// Any number will do that neither an echo nor a text protocol would answer with.
pub(super) const NONCE: u32 = 0x00C0_11EC;
/// How long the store may take to confirm that a wait is cancelled.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// A store's client. Only [`wait`](Self::wait) has a deadline; the caller applies the others.
///
/// # Cancellation
///
/// No method is cancel safe. Replies are untagged, so one left unread would pass for the next:
/// once a call is dropped or fails midway, every later call fails. A query over the size limits
/// is refused unsent, with [`ErrorKind::InvalidInput`], and leaves the client usable.
pub(crate) struct Client {
    stream: TcpStream,
    mid_query: bool,
}

impl Client {
    /// Validates and pings over a connected stream.
    ///
    /// A peer that answers as no store would gives [`ErrorKind::InvalidData`]. One that hangs up
    /// without a word may be a store that is closing, so it gives the connection's own error.
    pub(crate) async fn handshake(mut stream: TcpStream) -> io::Result<Client> {
        stream.set_nodelay(true)?;
        stream.write_all(&[&GREETING[..], &Query::Ping { nonce: NONCE }.encode()?].concat()).await?;

        // Byte by byte, so that a stranger who says little is found out at once.
        let (echo, refusal) = (NONCE.to_le_bytes(), NOT_ALLOWED.to_le_bytes());
        let mut answer = Vec::new();
        loop {
            answer.push(stream.read_u8().await.map_err(explain_hang_up)?);
            if answer == echo {
                return Ok(Client { stream, mid_query: false });
            } else if answer == refusal {
                return Err(io::Error::new(
                    ErrorKind::PermissionDenied,
                    "the store does not allow this host",
                ));
            } else if !echo.starts_with(&answer) && !refusal.starts_with(&answer) {
                return Err(not_a_store());
            }
        }
    }

    /// Returns once sent, for the store does not reply. This client's later queries see the value.
    pub(crate) async fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(Query::Set { key: &prefixed(key), value }).await?;
        self.finish(Ok(()))
    }

    /// Extends the value, or creates it. Like [`set`](Self::set), it returns once sent.
    pub(crate) async fn append(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(Query::Append { key: &prefixed(key), value }).await?;
        self.finish(Ok(()))
    }

    /// Adds to a counter that starts at zero, and returns the sum.
    pub(crate) async fn add(&mut self, key: &str, delta: i64) -> io::Result<i64> {
        self.send(Query::Add { key: &prefixed(key), delta }).await?;
        let sum = self.stream.read_i64_le().await;
        self.finish(sum)
    }

    /// Whether the key exists now.
    pub(crate) async fn check(&mut self, key: &str) -> io::Result<bool> {
        self.send(Query::Check { keys: vec![&prefixed(key)] }).await?;
        let exists = self.stream.read_u8().await.and_then(|status| match status {
            PRESENT => Ok(true),
            ABSENT => Ok(false),
            _ => Err(not_a_store()),
        });
        self.finish(exists)
    }

    /// Waits until the key exists, with no deadline, and returns its value.
    ///
    /// Dropping the future leaves the client unusable. To give up and carry on, first
    /// [`wait`](Self::wait).
    pub(crate) async fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        let key = prefixed(key);
        self.send(Query::Wait { keys: vec![&key] }).await?;
        let arrived = self.expect(PRESENT).await;
        self.finish(arrived)?;

        self.send(Query::Get { key: &key }).await?;
        let value = self.read_value().await;
        self.finish(value)
    }

    /// Whether all the keys came to exist within `timeout`. The client stays usable either way.
    ///
    /// A store that has stopped answering gives [`ErrorKind::TimedOut`], [`CANCEL_PATIENCE`] later.
    pub(crate) async fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        let keys: Vec<_> = keys.iter().map(|key| prefixed(key)).collect();
        let exchange = async {
            self.send(Query::Wait { keys: keys.iter().map(Vec::as_slice).collect() }).await?;
            let arrived = match time::timeout(timeout, self.expect(PRESENT)).await {
                Ok(arrived) => arrived.map(|()| true),
                Err(_) => self.cancel_wait().await,
            };
            self.finish(arrived)
        };
        time::timeout(timeout.saturating_add(CANCEL_PATIENCE), exchange)
            .await
            .map_err(|_| io::Error::new(ErrorKind::TimedOut, "the store has stopped answering"))?
    }

    /// Whether the keys arrived after all, their answer having crossed the cancellation.
    async fn cancel_wait(&mut self) -> io::Result<bool> {
        self.stream.write_all(&Query::CancelWait.encode()?).await?;
        match self.stream.read_u8().await? {
            CANCELLED => Ok(false),
            PRESENT => self.expect(CANCELLED).await.map(|()| true),
            _ => Err(not_a_store()),
        }
    }

    /// Begins an exchange, which [`finish`](Self::finish) ends.
    async fn send(&mut self, query: Query<'_>) -> io::Result<()> {
        if self.mid_query {
            return Err(io::Error::new(
                ErrorKind::NotConnected,
                "an earlier query to the store was cut short",
            ));
        }
        let bytes = query.encode().map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
        self.mid_query = true;
        self.stream.write_all(&bytes).await
    }

    fn finish<T>(&mut self, reply: io::Result<T>) -> io::Result<T> {
        self.mid_query = reply.is_err();
        reply.map_err(explain_hang_up)
    }

    /// Cancel safe, since it reads a single byte.
    async fn expect(&mut self, status: u8) -> io::Result<()> {
        if self.stream.read_u8().await? == status { Ok(()) } else { Err(not_a_store()) }
    }

    async fn read_value(&mut self) -> io::Result<Vec<u8>> {
        let length = protocol::reply_length(self.stream.read_u64_le().await?)?;
        // Grows with what arrives, not with what is claimed.
        let mut value = Vec::new();
        (&mut self.stream).take(length as u64).read_to_end(&mut value).await?;
        if value.len() == length { Ok(value) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

/// PyTorch's client keeps its callers' keys under a slash, apart from its own bookkeeping.
fn prefixed(key: &str) -> Vec<u8> {
    [b"/", key.as_bytes()].concat()
}

fn not_a_store() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the peer does not speak the store's protocol")
}

fn explain_hang_up(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ ErrorKind::UnexpectedEof => io::Error::new(kind, "the store closed the connection"),
        _ => error,
    }
}

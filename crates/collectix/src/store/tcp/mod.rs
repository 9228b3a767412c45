//! The store that speaks the wire protocol of PyTorch's `TCPStore`. Either end may be PyTorch's.

mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(super) mod protocol;
mod server;
mod session;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use parking_lot::Mutex;

use self::connection::{Connection, Ping};
use self::protocol::Query;
pub(crate) use self::server::Server;
use super::Store;
use super::table::Table;
use crate::net;

/// How long a store in this process has for each answer.
const OWN_STORE_TIMEOUT: Duration = Duration::from_secs(60);
/// How many clients a store serves at once if it is not told how many to expect.
pub(crate) const MAX_CLIENTS: usize = 1 << 14;

/// A client of a store that speaks PyTorch's `TCPStore` protocol, and perhaps that store's host too.
///
/// The protocol has no authentication: whoever can reach the port can read and write every key.
///
/// ```
/// use std::time::Duration;
///
/// use collectix::store::{Store, TcpStore};
///
/// let host = TcpStore::host(([127, 0, 0, 1], 0).into())?;
/// let client = TcpStore::connect(host.address(), Duration::from_secs(30))?;
/// client.set("step", b"100")?;
/// assert_eq!(host.add("step", 1)?, 101);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpStore {
    address: SocketAddr,
    own: IpAddr,
    ping: Ping,
    timeout: Duration,
    /// A call takes one or opens another, so that a wait holds up no other thread.
    idle: Mutex<Vec<Connection>>,
    _server: Option<Server>,
}

impl TcpStore {
    /// Connects to a store that is already listening. It has `timeout` to accept, and then for each answer.
    pub fn connect(address: impl ToSocketAddrs, timeout: Duration) -> io::Result<Self> {
        let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
        for address in address.to_socket_addrs()? {
            match Connection::open_first(address, timeout) {
                Ok(connection) => {
                    let (own, ping) = (connection.own_address()?, connection.ping);
                    return Ok(Self {
                        address,
                        own,
                        ping,
                        timeout,
                        idle: Mutex::new(vec![connection]),
                        _server: None,
                    });
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Serves an empty store at `address` until this is dropped. With port 0, the system picks one.
    pub fn host(address: SocketAddr) -> io::Result<Self> {
        let (server, address) = Self::serve(net::listen(address)?, MAX_CLIENTS, &[])?;
        Ok(Self { _server: Some(server), ..Self::connect(address, OWN_STORE_TIMEOUT)? })
    }

    /// Where the store was reached.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves a store that starts with `entries`. Also returns the address at which this machine reaches it.
    pub(crate) fn serve(
        listener: TcpListener,
        max_clients: usize,
        entries: &[(&str, &[u8])],
    ) -> io::Result<(Server, SocketAddr)> {
        let (address, mut table) = (net::from_within(listener.local_addr()?), Table::default());
        entries.iter().for_each(|(key, value)| table.set(&on_wire(key), value));
        Ok((Server::start(listener, max_clients, table)?, address))
    }

    /// This end of the first connection.
    pub(crate) fn own_address(&self) -> IpAddr {
        self.own
    }

    pub(crate) fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Replies are untagged, so a connection that fails is not used again.
    fn call<T>(&self, query: &Query, reply: impl FnOnce(&mut Connection) -> io::Result<T>) -> io::Result<T> {
        let bytes = query.encode_or_refuse()?;
        let idle = self.idle.lock().pop();
        let mut connection =
            idle.map_or_else(|| Connection::open(self.address, self.ping, self.timeout), Ok)?;
        let sent = connection.set_timeout(self.timeout).and_then(|()| connection.send(&bytes));
        let reply = sent.and_then(|()| reply(&mut connection)).map_err(connection::explain)?;
        self.idle.lock().push(connection);
        Ok(reply)
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpStore").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(&Query::Set { key: &on_wire(key), value }, Connection::confirm)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        // The protocol has no answer for a missing key.
        let get = || self.call(&Query::Get { key: &on_wire(key) }, Connection::value);
        self.check(&[key])?.then(get).transpose()
    }

    fn add(&self, key: &str, delta: i64) -> io::Result<i64> {
        self.call(&Query::Add { key: &on_wire(key), delta }, Connection::number)
    }

    fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(&Query::Append { key: &on_wire(key), value }, Connection::confirm)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        self.call(&Query::CompareSet { key: &on_wire(key), expected, desired }, Connection::value)
    }

    fn check(&self, keys: &[&str]) -> io::Result<bool> {
        all_on_wire(keys, |keys| self.call(&Query::Check { keys }, Connection::presence))
    }

    fn delete(&self, key: &str) -> io::Result<bool> {
        Ok(self.call(&Query::Delete { key: &on_wire(key) }, Connection::number)? == 1)
    }

    fn num_keys(&self) -> io::Result<usize> {
        self.call(&Query::CountKeys, Connection::number)?.try_into().map_err(|_| connection::not_a_store())
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> io::Result<bool> {
        let arrival = |connection: &mut Connection| connection.arrival(timeout, self.timeout);
        all_on_wire(keys, |keys| self.call(&Query::Wait { keys }, arrival))
    }

    fn multi_get(&self, keys: &[&str]) -> io::Result<Vec<Option<Vec<u8>>>> {
        if keys.is_empty() || !self.check(keys)? {
            return keys.iter().map(|key| self.get(key)).collect();
        }
        let values =
            |connection: &mut Connection| keys.iter().map(|_| connection.value().map(Some)).collect();
        all_on_wire(keys, |keys| self.call(&Query::MultiGet { keys }, values))
    }

    fn multi_set(&self, entries: &[(&str, &[u8])]) -> io::Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
        all_on_wire(&keys, |keys| {
            let entries = keys.into_iter().zip(values.iter().copied()).collect();
            self.call(&Query::MultiSet { entries }, Connection::confirm)
        })
    }
}

/// PyTorch's client keeps its callers' keys under a slash, apart from its own bookkeeping.
fn on_wire(key: &str) -> Vec<u8> {
    [b"/", key.as_bytes()].concat()
}

fn all_on_wire<T>(keys: &[&str], call: impl FnOnce(Vec<&[u8]>) -> T) -> T {
    let keys: Vec<_> = keys.iter().map(|key| on_wire(key)).collect();
    call(keys.iter().map(Vec::as_slice).collect())
}

//! The store at which the ranks meet: who serves it, and how it is reached.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::UniqueId;
use super::participant::LINGER;
use super::registry::JoinError;
use crate::deadline::Deadline;
use crate::net::{self, EVERYWHERE, LOOPBACK, PendingHandshakes, interfaces};
use crate::platform::files;
use crate::store::tcp::Server;
use crate::store::url::{self, Location, Url};
use crate::store::{Store, TcpStore};

/// How long an address has to answer before the next is tried. It doubles after each round that times out.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Room at rank 0's store for processes that are there by mistake, so that they can be told so.
const SPARE_CLIENTS: usize = 64;
/// Descriptors for the links and for the program's own files.
const OTHER_DESCRIPTORS: usize = 128;

#[derive(Clone)]
pub(crate) enum StoreSource {
    Given(Arc<dyn Store>),
    Named(Url),
    Id(UniqueId),
}

/// The two ends of the connection to a TCP store.
#[derive(Clone, Copy)]
pub(super) struct StoreRoute {
    pub own: IpAddr,
    pub store: IpAddr,
}

impl StoreSource {
    /// Where rank 0 is to serve the store, if it is.
    pub(super) fn served_at(&self) -> Option<SocketAddr> {
        let Self::Named(Url { location: Location::Tcp { host, port }, is_external: false, .. }) = self else {
            return None;
        };
        let ip = match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            _ if host.eq_ignore_ascii_case("localhost") => LOOPBACK,
            _ => EVERYWHERE,
        };
        Some((ip, *port).into())
    }

    pub(super) fn serve(&self, size: usize) -> Result<Option<Server>, JoinError> {
        let Some(address) = self.served_at() else { return Ok(None) };
        let (port, max_clients, refuse) =
            (address.port(), size + SPARE_CLIENTS, |why| JoinError::new(why, &[0]));
        if let Err(limit) =
            files::allow_descriptors((max_clients + PendingHandshakes::CAPACITY + OTHER_DESCRIPTORS) as u64)
            && limit <= size as u64
        {
            return Err(refuse(format!(
                "rank 0 may open {limit} descriptors, too few for {size} ranks: raise `ulimit -n`"
            )));
        }
        match net::listen(address).and_then(|listener| TcpStore::serve(listener, max_clients)) {
            Ok((server, _)) => Ok(Some(server)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(refuse(port_is_taken(port))),
            Err(error) => Err(refuse(format!("rank 0 cannot listen on port {port}: {error}"))),
        }
    }

    /// Tries until the store answers, since it may start after this rank.
    pub(super) fn reach(
        &self,
        rank: usize,
        deadline: Deadline,
        timeout: Duration,
    ) -> Result<(Arc<dyn Store>, Option<StoreRoute>), JoinError> {
        let (mut pauses, mut connect_timeout) = (deadline.pauses(), FIRST_CONNECT_TIMEOUT);
        loop {
            let error = match self.open(rank, connect_timeout.min(timeout), deadline.extended(LINGER).left())
            {
                Ok(opened) => return Ok(opened),
                Err(error) => error,
            };
            if error.kind() == ErrorKind::TimedOut {
                connect_timeout = connect_timeout.saturating_mul(2);
            }
            let is_permanent = match self {
                Self::Named(Url { location: Location::File(_), .. }) => true,
                Self::Named(_) => {
                    [ErrorKind::InvalidData, ErrorKind::InvalidInput, ErrorKind::PermissionDenied]
                        .contains(&error.kind())
                }
                _ => false,
            };
            match (pauses.next().filter(|_| !is_permanent), self.served_at()) {
                (Some(pause), _) => std::thread::sleep(pause),
                (None, Some(address)) if error.kind() == ErrorKind::InvalidData => {
                    return Err(JoinError::new(port_is_taken(address.port()), &[0]));
                }
                (None, _) if is_permanent => {
                    return Err(JoinError::new(format!("{self} cannot be opened: {error}"), &[]));
                }
                (None, Some(_)) => {
                    return Err(JoinError::new(
                        format!("rank 0 was not found at {self:#} within {timeout:?}: {error}"),
                        &[0],
                    ));
                }
                (None, None) => {
                    return Err(JoinError::new(
                        format!("{self} was not found within {timeout:?}: {error}"),
                        &[],
                    ));
                }
            }
        }
    }

    /// A server has `connect_timeout` to accept, and then `timeout` for each answer.
    fn open(
        &self,
        rank: usize,
        connect_timeout: Duration,
        timeout: Duration,
    ) -> io::Result<(Arc<dyn Store>, Option<StoreRoute>)> {
        let (addresses, prefix) = match self {
            Self::Given(store) => return Ok((Arc::clone(store), None)),
            Self::Id(id) => (id.routes(), None),
            Self::Named(Url { location: Location::Tcp { host, port }, prefix, .. }) => {
                let addresses = match self.served_at() {
                    // No name is looked up for this machine, where that may be slow or fail.
                    Some(bound) if rank == 0 || bound.ip() != EVERYWHERE || interfaces::is_own_name(host) => {
                        vec![net::from_within(bound)]
                    }
                    _ => (host.as_str(), *port).to_socket_addrs()?.collect(),
                };
                (addresses, prefix.as_deref())
            }
            Self::Named(Url { location, prefix, .. }) => {
                return Ok((url::under(prefix.as_deref(), location.open(timeout)?), None));
            }
        };
        let store = TcpStore::connect(&addresses[..], connect_timeout)?.with_timeout(timeout);
        let path = StoreRoute { own: store.own_address(), store: store.address().ip().to_canonical() };
        Ok((url::under(prefix, Arc::new(store)), Some(path)))
    }
}

fn port_is_taken(port: u16) -> String {
    format!("port {port} is taken, by another program or by a second rank 0: set MASTER_PORT to a free one")
}

/// The alternate form shows only the address or the path.
impl fmt::Display for StoreSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("the store"),
            Self::Named(url) if f.alternate() => url.location.fmt(f),
            Self::Named(url) => write!(f, "the store at {}", url.location),
            Self::Id(_) => f.write_str("the store of the unique id"),
        }
    }
}

impl fmt::Debug for StoreSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! The store at which the ranks meet: who serves it, and how it is reached.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::UniqueId;
use super::attendee::PARTING;
use super::roll::Refusal;
use crate::deadline::Deadline;
use crate::net::{self, EVERYWHERE, LOOPBACK, PendingHandshakes, interfaces};
use crate::platform::files;
use crate::store::tcp::Server;
use crate::store::url::{self, Place, Url};
use crate::store::{Store, TcpStore};

/// How long an address first has to answer before the next is tried. It doubles each time round.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// Room at rank 0's store for processes that are there by mistake, so that they can be told so.
const SPARE_SEATS: usize = 64;
/// Descriptors for the links and for the program's own files.
const OTHER_DESCRIPTORS: usize = 128;

#[derive(Clone)]
pub(crate) enum Venue {
    Given(Arc<dyn Store>),
    Named(Url),
    Id(UniqueId),
}

/// The two ends of the connection to a TCP store.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub own: IpAddr,
    pub store: IpAddr,
}

impl Venue {
    /// Where rank 0 is to serve the store, if it is.
    pub(super) fn served_at(&self) -> Option<SocketAddr> {
        let Self::Named(Url { place: Place::Tcp { host, port }, is_external: false, .. }) = self else {
            return None;
        };
        let ip = match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            _ if host.eq_ignore_ascii_case("localhost") => LOOPBACK,
            _ => EVERYWHERE,
        };
        Some((ip, *port).into())
    }

    pub(super) fn serve(&self, size: usize) -> Result<Option<Server>, Refusal> {
        let Some(address) = self.served_at() else { return Ok(None) };
        let (port, seats, refuse) = (address.port(), size + SPARE_SEATS, |why| Refusal::new(why, &[0]));
        if let Err(limit) =
            files::allow_descriptors((seats + PendingHandshakes::CAPACITY + OTHER_DESCRIPTORS) as u64)
            && limit <= size as u64
        {
            return Err(refuse(format!(
                "rank 0 may open {limit} descriptors, too few for {size} ranks: raise `ulimit -n`"
            )));
        }
        match net::listen(address).and_then(|listener| TcpStore::serve(listener, seats)) {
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
    ) -> Result<(Arc<dyn Store>, Option<Path>), Refusal> {
        let (mut pauses, mut patience) = (deadline.pauses(), FIRST_PATIENCE);
        loop {
            let error = match self.open(rank, patience.min(timeout), deadline.extended(PARTING).left()) {
                Ok(opened) => return Ok(opened),
                Err(error) => error,
            };
            if error.kind() == ErrorKind::TimedOut {
                patience = patience.saturating_mul(2);
            }
            let is_lasting = match self {
                Self::Named(Url { place: Place::File(_), .. }) => true,
                Self::Named(_) => {
                    [ErrorKind::InvalidData, ErrorKind::InvalidInput, ErrorKind::PermissionDenied]
                        .contains(&error.kind())
                }
                _ => false,
            };
            match (pauses.next().filter(|_| !is_lasting), self.served_at()) {
                (Some(pause), _) => std::thread::sleep(pause),
                (None, Some(address)) if error.kind() == ErrorKind::InvalidData => {
                    return Err(Refusal::new(port_is_taken(address.port()), &[0]));
                }
                (None, _) if is_lasting => {
                    return Err(Refusal::new(format!("{self} cannot be opened: {error}"), &[]));
                }
                (None, Some(_)) => {
                    return Err(Refusal::new(
                        format!("rank 0 was not found at {self:#} within {timeout:?}: {error}"),
                        &[0],
                    ));
                }
                (None, None) => {
                    return Err(Refusal::new(
                        format!("{self} was not found within {timeout:?}: {error}"),
                        &[],
                    ));
                }
            }
        }
    }

    /// A server has `patience` to accept, and then `timeout` for each answer.
    fn open(
        &self,
        rank: usize,
        patience: Duration,
        timeout: Duration,
    ) -> io::Result<(Arc<dyn Store>, Option<Path>)> {
        let (addresses, prefix) = match self {
            Self::Given(store) => return Ok((Arc::clone(store), None)),
            Self::Id(id) => (id.routes(), None),
            Self::Named(Url { place: Place::Tcp { host, port }, prefix, .. }) => {
                let addresses = match self.served_at() {
                    // No name is looked up for this machine, where that may be slow or fail.
                    Some(bound) if rank == 0 || bound.ip() != EVERYWHERE || interfaces::is_own_name(host) => {
                        vec![net::from_within(bound)]
                    }
                    _ => (host.as_str(), *port).to_socket_addrs()?.collect(),
                };
                (addresses, prefix.as_deref())
            }
            Self::Named(Url { place, prefix, .. }) => {
                return Ok((url::under(prefix.as_deref(), place.open(timeout)?), None));
            }
        };
        let store = TcpStore::connect(&addresses[..], patience)?.with_timeout(timeout);
        let path = Path { own: store.own_address(), store: store.address().ip().to_canonical() };
        Ok((url::under(prefix, Arc::new(store)), Some(path)))
    }
}

fn port_is_taken(port: u16) -> String {
    format!("port {port} is taken, by another program or by a second rank 0: set MASTER_PORT to a free one")
}

/// The alternate form is only the place.
impl fmt::Display for Venue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("the store"),
            Self::Named(url) if f.alternate() => url.place.fmt(f),
            Self::Named(url) => write!(f, "the store at {}", url.place),
            Self::Id(_) => f.write_str("the store of the unique id"),
        }
    }
}

impl fmt::Debug for Venue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

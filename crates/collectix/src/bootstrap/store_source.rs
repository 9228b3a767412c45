//! The store at which the ranks meet, and how it is reached.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::UniqueId;
use super::master::{Master, port_is_taken};
use super::participant::LINGER;
use super::registry::JoinError;
use crate::deadline::Deadline;
use crate::store::url::{self, Location, Url};
use crate::store::{Store, TcpStore};

/// How long an address has to answer before the next is tried. It doubles after each round that times out.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to leave another job's store alone. The strangers that ask it take up its spare connections.
const OTHER_JOB_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) enum StoreSource {
    Given(Arc<dyn Store>),
    /// One of the ranks serves it.
    Master(Master),
    /// torchrun's agent serves it, and did so before it started any rank.
    Agent(Url),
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
    pub(super) fn master(&self) -> Option<&Master> {
        if let Self::Master(master) = self { Some(master) } else { None }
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
            let answer_timeout = deadline.extended(LINGER).left();
            let error = match self.open(rank, connect_timeout.min(timeout), answer_timeout) {
                Ok(opened) => return Ok(opened),
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::TimedOut => connect_timeout = connect_timeout.saturating_mul(2),
                ErrorKind::ResourceBusy => std::thread::sleep(OTHER_JOB_PAUSE.min(deadline.left())),
                _ => {}
            }
            if self.is_permanent(&error) {
                return Err(self.refusal(&error));
            }
            std::thread::sleep(pauses.next().ok_or_else(|| self.not_found(&error, timeout))?);
        }
    }

    /// Makes one attempt to reach a store that no rank serves.
    pub(super) fn open_once(&self, timeout: Duration) -> io::Result<Arc<dyn Store>> {
        self.open(0, timeout, timeout).map(|(store, _)| store)
    }

    fn is_permanent(&self, error: &io::Error) -> bool {
        use ErrorKind::{ConnectionReset, InvalidData, InvalidInput, PermissionDenied, UnexpectedEof};
        match (self, error.kind()) {
            (Self::Given(_) | Self::Id(_), _) => false,
            (Self::Named(Url { location: Location::File(_), .. }), _) => true,
            (Self::Agent(_), UnexpectedEof | ConnectionReset) => true,
            (_, kind) => [InvalidData, InvalidInput, PermissionDenied].contains(&kind),
        }
    }

    fn refusal(&self, error: &io::Error) -> JoinError {
        match (self, error.kind()) {
            (Self::Master(master), ErrorKind::InvalidData) => {
                JoinError::new(port_is_taken(master.port), &[0])
            }
            _ => JoinError::new(format!("{self} cannot be opened: {error}{}", self.advice(error)), &[]),
        }
    }

    fn not_found(&self, error: &io::Error, timeout: Duration) -> JoinError {
        let (what, ranks) = match self.master() {
            Some(master) if master.is_served_by_first_task() => {
                (format!("the first task on the step's first node was not found at {master}"), &[][..])
            }
            Some(master) => (format!("rank 0 was not found at {master}"), &[0][..]),
            None => (format!("{self} was not found"), &[][..]),
        };
        JoinError::new(format!("{what} within {timeout:?}: {error}{}", self.advice(error)), ranks)
    }

    fn advice(&self, error: &io::Error) -> &'static str {
        match (self, error.kind()) {
            (
                Self::Agent(_) | Self::Named(Url { location: Location::Tcp { .. }, .. }),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset,
            ) => "; PyTorch's store does that before version 2.2, which is the oldest that works",
            _ => "",
        }
    }

    /// A server has `connect_timeout` to accept, and then `timeout` for each answer.
    fn open(
        &self,
        rank: usize,
        connect_timeout: Duration,
        timeout: Duration,
    ) -> io::Result<(Arc<dyn Store>, Option<StoreRoute>)> {
        let (store, prefix) = match self {
            Self::Given(store) => return Ok((Arc::clone(store), None)),
            Self::Id(id) => (TcpStore::connect(&id.routes()[..], connect_timeout)?, None),
            Self::Master(master) => (master.connect(rank, connect_timeout)?, master.prefix.as_deref()),
            Self::Agent(Url { location, prefix, .. }) | Self::Named(Url { location, prefix, .. }) => {
                let Location::Tcp { host, port } = location else {
                    return Ok((url::under(prefix.as_deref(), location.open(timeout)?), None));
                };
                (TcpStore::connect((host.as_str(), *port), connect_timeout)?, prefix.as_deref())
            }
        };
        let path = StoreRoute { own: store.own_address(), store: store.address().ip().to_canonical() };
        Ok((url::under(prefix, Arc::new(store.with_timeout(timeout))), Some(path)))
    }
}

impl fmt::Display for StoreSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("the store"),
            Self::Master(master) => write!(f, "the store at {master}"),
            Self::Agent(url) => write!(f, "torchrun's store at {}", url.location),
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

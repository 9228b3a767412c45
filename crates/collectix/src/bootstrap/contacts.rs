//! Where a newcomer first looks for the members of a running job. Everything here may block.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::launcher_store::LauncherStore;
use super::master::Master;
use super::notice::Notice;
use super::store_source::StoreSource;
use crate::net::Endpoint;
use crate::secret::{Mac, Secret};
use crate::transport::observation::Entry;

/// How long a store has to accept, and to answer.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// A host, and the ports at which members may listen there.
pub(crate) type HostPorts = (String, RangeInclusive<u16>);

#[derive(Clone)]
pub(crate) enum ContactSource {
    Given(Vec<HostPorts>),
    Launcher(LauncherStore),
    /// A store that outlasts the start of the job.
    Store(StoreSource),
    /// Rank 0 served the store only while the ranks met. What is left are the ranks on this host that used its port, and
    /// the ports that ranks may have on the master's host.
    Master(Master, Option<RangeInclusive<u16>>),
}

/// What a source knows of a job.
#[derive(Default)]
pub(super) struct Contacts {
    pub addresses: Vec<SocketAddr>,
    pub job: Option<u64>,
    pub invitation: Option<Mac>,
}

impl ContactSource {
    /// Returns nothing if a store has yet to hear of a job.
    pub(super) fn read(&self, secret: &Secret) -> io::Result<Option<Contacts>> {
        let notice = match self {
            Self::Given(hosts) => {
                return Ok(Some(Contacts { addresses: resolve(hosts)?, ..Contacts::default() }));
            }
            Self::Master(master, ports) => return near_master(master, ports.as_ref()).map(Some),
            Self::Launcher(launcher) => Notice::read(&launcher.connect()?, secret)?,
            Self::Store(source) => Notice::read(&*source.open_once(STORE_TIMEOUT)?, secret)?,
        };
        Ok(notice.map(|Notice { list, invitation }| Contacts {
            addresses: list.endpoints.iter().flat_map(Endpoint::routes_from_outside).collect(),
            job: Some(list.job),
            invitation,
        }))
    }
}

fn resolve(hosts: &[HostPorts]) -> io::Result<Vec<SocketAddr>> {
    let (mut addresses, mut failure) = (Vec::new(), None);
    for (host, ports) in hosts {
        match (host.as_str(), 0).to_socket_addrs() {
            Ok(found) => addresses
                .extend(found.flat_map(|it| ports.clone().map(move |port| SocketAddr::new(it.ip(), port)))),
            Err(error) => failure = Some(io::Error::new(ErrorKind::NotFound, format!("{host}: {error}"))),
        }
    }
    // The name of a machine that has been taken away may not resolve any more.
    failure.filter(|_| addresses.is_empty()).map_or(Ok(addresses), Err)
}

fn near_master(master: &Master, ports: Option<&RangeInclusive<u16>>) -> io::Result<Contacts> {
    let mut entries = Entry::list().unwrap_or_default();
    entries.retain(|entry| entry.master_port == Some(master.port));
    match (entries.first().zip(entries.last()), ports) {
        (Some((first, last)), _) if first.job != last.job => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "several jobs on this host have met there: set COLLECTIX_MEMBERS to an address that `collectix status` shows",
        )),
        (Some((first, _)), _) => Ok(Contacts {
            addresses: entries.iter().flat_map(|entry| entry.endpoint.routes_from_outside()).collect(),
            job: Some(first.job),
            invitation: first.invitation,
        }),
        (None, Some(ports)) => Ok(Contacts {
            addresses: resolve(&[(master.host.clone(), ports.clone())])?,
            ..Contacts::default()
        }),
        (None, None) => Err(io::Error::new(
            ErrorKind::NotFound,
            "no rank on this host has met there, and rank 0 serves that store only while a job starts: set \
             COLLECTIX_MEMBERS to a member's HOST:PORT, or start the job with a COLLECTIX_STORE that outlasts it",
        )),
    }
}

impl fmt::Display for ContactSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("COLLECTIX_MEMBERS"),
            Self::Launcher(_) => f.write_str("the launcher"),
            Self::Store(source) => source.fmt(f),
            Self::Master(master, _) => write!(f, "the master port of {master}"),
        }
    }
}

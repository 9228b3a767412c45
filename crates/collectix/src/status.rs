//! Asks the ranks of a running job what they are doing, for `collectix status`.
//!
//! **This module is internal**, and may change in any release.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};

use collectix_core::dump::Dump;
use futures::StreamExt;

use crate::bootstrap::settings::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Endpoint;
use crate::platform::environment::{Environment, invalid};
pub use crate::transport::observation::Unanswered;
use crate::transport::observation::{Entry, Members, Observer};

/// How many of a job's listed ranks are asked for its members. Some may be stopped.
const RANKS_ASKED_FIRST: usize = 8;
/// How many ranks are asked at a time.
const RANKS_ASKED_AT_ONCE: usize = 128;

/// A job that can be asked.
pub struct Job {
    /// Known beforehand only for a job on this host.
    pub id: Option<String>,
    observer: Observer,
    /// Where some of its ranks listen.
    addresses: Vec<SocketAddr>,
}

/// What the ranks of a job said at about one moment.
pub struct Snapshot {
    /// As in its flight records.
    pub job: String,
    /// The members of its latest group, by world rank.
    pub ranks: BTreeMap<usize, RankSnapshot>,
}

/// One rank's part of a [`Snapshot`].
pub struct RankSnapshot {
    /// Where other hosts are likeliest to reach it.
    pub address: Option<SocketAddr>,
    /// Its flight record.
    pub record: Result<Dump, Unanswered>,
}

impl Job {
    /// This user's jobs that have a rank on this host.
    pub fn on_this_host() -> Result<Vec<Self>> {
        let entries = Entry::list().map_err(|error| {
            Error::new(ErrorKind::System, format!("cannot list the running ranks: {error}"))
        })?;
        let job = |entries: &[Entry]| {
            let id = format!("{:016x}", entries[0].job);
            let observer =
                Observer::of(&entries[0]).map_err(|why| invalid(format!("job {id} uses TLS: {why}")))?;
            let asked = entries.iter().take(RANKS_ASKED_FIRST);
            let addresses = asked.flat_map(|entry| entry.endpoint.routes_from_outside()).collect();
            Ok(Self { id: Some(id), observer, addresses })
        };
        entries.chunk_by(|a, b| a.job == b.job).map(job).collect()
    }

    /// The job of the rank at `HOST:PORT`, with the token and the TLS folder that the environment names.
    pub fn at(address: &str) -> Result<Self> {
        let (settings, environment) = (Settings::default(), Environment::capture());
        let addresses = address
            .to_socket_addrs()
            .map_err(|error| invalid(format!("{address} is no HOST:PORT: {error}")))?;
        let token = settings.token(&environment).ok_or_else(|| {
            invalid("set COLLECTIX_TOKEN to the job's token. A job that has none can be asked only from its own hosts")
        })?;
        let observer = Observer::with_token(token, settings.tls_config(&environment)?);
        Ok(Self { id: None, observer, addresses: addresses.collect() })
    }

    /// Asks every rank for its pending calls, and for at most so many that have ended. This blocks for as long as the
    /// slowest rank has to answer. It fails if no rank says who the members are.
    pub fn snapshot(&self, recent: usize) -> Result<Snapshot, Unanswered> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|error| Unanswered::Failed(error.to_string()))?.block_on(async {
            let Members { job, endpoints } = self.observer.members(&self.addresses).await?;
            let ask = async |&(rank, ref endpoint): &(usize, Endpoint)| {
                let address = endpoint.addresses.first().map(|&ip| SocketAddr::new(ip, endpoint.port));
                (
                    rank,
                    RankSnapshot {
                        address,
                        record: self.observer.record((job, rank), endpoint, recent).await,
                    },
                )
            };
            let answers = futures::stream::iter(&endpoints).map(ask).buffer_unordered(RANKS_ASKED_AT_ONCE);
            Ok(Snapshot { job: format!("{job:016x}"), ranks: answers.collect().await })
        })
    }
}

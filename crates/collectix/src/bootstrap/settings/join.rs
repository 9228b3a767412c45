//! Works out this process's rank and the store at which the ranks meet, from the builder, the variables and
//! the launcher.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::launcher::{Launcher, named};
use super::{Settings, Transport, check_size};
use crate::bootstrap::store_source::StoreSource;
use crate::error::Result;
use crate::net::tls::TlsConfig;
use crate::net::{LOOPBACK, Network, interfaces};
use crate::platform::environment::{Environment, invalid, parse, switch};
use crate::secret::Secret;
use crate::store::url::{self, Location, Url, master_variables};
use crate::transport::auth::JobCredentials;

/// The master port under a launcher that gives its job no number. It is PyTorch's too.
const USUAL_PORT: u16 = 29500;
/// A job's number picks its master port from these. Their count is prime, and they lie below the ephemeral ports.
const JOB_PORTS: RangeInclusive<u16> = 20000..=29972;

/// What a rank needs to connect to the others.
#[derive(Debug)]
pub(crate) struct JoinConfig {
    pub rank: usize,
    pub size: usize,
    pub transport: Transport,
    pub credentials: JobCredentials,
    pub network: Network,
}

/// Where the builder says that the ranks meet.
#[derive(Clone)]
pub(crate) enum StoreChoice {
    Master(String, u16),
    Url(String),
    Source(StoreSource),
}

impl Settings {
    /// Returns nothing for a group of one. It reads the TLS files and lists the interfaces, so it may block.
    pub fn join_config(&self, environment: &Environment) -> Result<Option<(JoinConfig, StoreSource)>> {
        let transport = environment.or(self.transport, "COLLECTIX_TRANSPORT", "auto, shm or tcp", parse)?;
        let network = self.network(environment)?;
        let tls = self.tls_config(environment)?;
        let Some((rank, size, launcher)) = self.identity(environment)? else { return Ok(None) };
        let source = self.store_source(environment, size, &launcher, &network)?;
        let token =
            || environment.text("COLLECTIX_TOKEN").map(|token| Secret::default().derive(token.as_bytes()));
        let mut secret = self.token.clone().or_else(token).unwrap_or_default();
        if let StoreSource::Id(id) = &source {
            secret = secret.derive(&id.secret);
        }
        Ok(Some((
            JoinConfig {
                rank,
                size,
                transport: transport.unwrap_or_default(),
                credentials: JobCredentials { secret, tls },
                network,
            },
            source,
        )))
    }

    fn tls_config(&self, environment: &Environment) -> Result<Option<TlsConfig>> {
        let folder = self.tls.clone().or_else(|| environment.text("COLLECTIX_TLS").map(PathBuf::from));
        let load = |folder: PathBuf| {
            TlsConfig::load(&folder)
                .map_err(|why| invalid(format!("COLLECTIX_TLS={}: {why}", folder.display())))
        };
        folder.map(load).transpose()
    }

    fn identity(&self, environment: &Environment) -> Result<Option<(usize, usize, Launcher)>> {
        let (rank, size, mut launcher) = match self.rank {
            Some((rank, size)) => (Some(("RANK", rank)), Some(("WORLD_SIZE", size)), Launcher::default()),
            None => (
                named(environment, "RANK")?,
                named(environment, "WORLD_SIZE")?,
                Launcher::detect(environment)?,
            ),
        };
        let ((rank_name, rank), (size_name, size)) = match (rank.or(launcher.rank), size.or(launcher.size)) {
            (None, None | Some((_, 1))) => return Ok(None),
            (Some((name, rank)), None) => {
                return Err(invalid(format!("{name}={rank} is set, but WORLD_SIZE is not")));
            }
            (None, Some((name, size))) => {
                return Err(invalid(format!("{name}={size} is set, but RANK is not")));
            }
            (Some(rank), Some(size)) => (rank, size),
        };
        check_size(size_name, size)?;
        if rank >= size {
            let last = size - 1;
            return Err(invalid(format!(
                "{rank_name}={rank} is out of range: with {size_name}={size} the last rank is {last}"
            )));
        }
        // If the size is not the launcher's, the launcher's count of local ranks says nothing about this job.
        if launcher.size.is_some_and(|(_, own)| own != size) {
            launcher.local_size = None;
        }
        if self.rank.is_none() {
            launcher.local_size = environment.number("LOCAL_WORLD_SIZE")?.or(launcher.local_size);
        }
        Ok((size > 1).then_some((rank, size, launcher)))
    }

    fn store_source(
        &self,
        environment: &Environment,
        size: usize,
        launcher: &Launcher,
        network: &Network,
    ) -> Result<StoreSource> {
        let read =
            |name: &str, text: &str| text.trim().parse().map_err(|why| invalid(format!("{name}{why}")));
        let mut url = match &self.store {
            Some(StoreChoice::Source(source)) => return Ok(source.clone()),
            Some(StoreChoice::Master(_, 0)) => {
                return Err(invalid("MASTER_PORT=0 is no port that other ranks could find"));
            }
            Some(StoreChoice::Master(host, port)) => {
                Url::at(Location::Tcp { host: url::unbracket(host), port: *port })
            }
            Some(StoreChoice::Url(text)) => read("the store's URL ", text)?,
            None => {
                read("COLLECTIX_STORE=", environment.text("COLLECTIX_STORE").as_deref().unwrap_or("env://"))?
            }
        };
        let is_one_machine = launcher.local_size == Some(size);
        if url.location == Location::Env {
            let (host, port) = master_variables(environment)?;
            if let (None, None, true, Some(folder)) = (&host, port, is_one_machine, &launcher.scratch) {
                url.location =
                    Location::File(folder.join(format!("collectix-{}", launcher.job.unwrap_or(0))));
                return Ok(StoreSource::Named(url));
            }
            let missing = |name| {
                invalid(format!("there are {size} ranks, but {name} is not set to say where rank 0 listens"))
            };
            let host = host
                .or_else(|| launcher.first_host.clone())
                .or_else(|| is_one_machine.then(|| LOOPBACK.to_string()));
            let host = host.ok_or_else(|| missing("MASTER_ADDR"))?;
            // Two jobs' numbers may pick the same port, so each job gets a prefix.
            url.prefix =
                url.prefix.or(launcher.job.filter(|_| port.is_none()).map(|job| format!("job-{job}")));
            let port =
                port.or_else(|| default_port(launcher, network)).ok_or_else(|| missing("MASTER_PORT"))?;
            url.location = Location::Tcp { host, port };
        }
        if let Location::Tcp { host, port } = &mut url.location {
            url.is_external |= agent_port(environment) == Some(*port);
            if is_one_machine && !url.is_external && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
                *host = LOOPBACK.to_string();
            }
        }
        Ok(StoreSource::Named(url))
    }

    pub fn network(&self, environment: &Environment) -> Result<Network> {
        let address_of = |name: String| {
            interfaces::address_of(&name).map_err(|why| invalid(format!("COLLECTIX_INTERFACE={name}: {why}")))
        };
        let interface = self.interface.clone().or_else(|| environment.text("COLLECTIX_INTERFACE"));
        let address = |text: &str| parse(&url::unbracket(text));
        let advertised = environment.or(self.address, "COLLECTIX_ADDRESS", "an IP address", address)?;
        if let Some(address) = advertised.filter(IpAddr::is_unspecified) {
            return Err(invalid(format!(
                "COLLECTIX_ADDRESS={address} is no address that other ranks could call"
            )));
        }
        let ports =
            environment.or(self.ports.clone(), "COLLECTIX_PORTS", "a range like 29600-29607", port_range)?;
        if let Some(ports) = ports.as_ref().filter(|ports| ports.is_empty() || ports.contains(&0)) {
            let (first, last) = (ports.start(), ports.end());
            return Err(invalid(format!(
                "COLLECTIX_PORTS={first}-{last} is not a rising range from 1 to 65535"
            )));
        }
        Ok(Network { interface: interface.map(address_of).transpose()?, advertised, ports })
    }
}

/// Whether a launcher has given this process a rank, even a malformed one.
pub(crate) fn has_rank() -> bool {
    let environment = Environment::capture();
    environment.text("RANK").is_some()
        || Launcher::detect(&environment).map_or(true, |launcher| launcher.rank.is_some())
}

/// The port on which torchrun's agent already serves a store.
fn agent_port(environment: &Environment) -> Option<u16> {
    switch(&environment.text("TORCHELASTIC_USE_AGENT_STORE")?)?
        .then(|| parse(&environment.text("MASTER_PORT")?))?
}

fn default_port(launcher: &Launcher, network: &Network) -> Option<u16> {
    launcher.rank?;
    let mut ports = match (network.ports.clone(), launcher.job) {
        (None, None) => return Some(USUAL_PORT),
        (ports, _) => ports.unwrap_or(JOB_PORTS),
    };
    ports.nth(launcher.job.unwrap_or(0) % ports.len())
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(parse(first.trim())?..=parse(last.trim())?)
}

impl fmt::Debug for StoreChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Master(host, port) => write!(f, "{host}:{port}"),
            Self::Url(text) => f.write_str(&url::without_password(text)),
            Self::Source(source) => source.fmt(f),
        }
    }
}

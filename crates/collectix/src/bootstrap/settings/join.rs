//! Works out this process's rank and how it connects, from the builder, the variables and the launcher.

use std::net::{IpAddr, TcpListener};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::launcher::{Launcher, first_set, hint};
use super::{Settings, TopologyFile, Transport, check_size};
use crate::bootstrap::launcher_store::LauncherStore;
use crate::bootstrap::store_source::StoreSource;
use crate::error::Result;
use crate::net::tls::TlsConfig;
use crate::net::{MAX_CONNECTIONS, Network, Reach, interfaces};
use crate::platform::environment::{Environment, invalid, parse, switch};
use crate::platform::{files, host};
use crate::runtime::threads::cores;
use crate::secret::Secret;
use crate::store::url;
use crate::transport::auth::JobCredentials;
use crate::transport::connector::LinkSettings;
use crate::transport::directory::PeerInfo;

/// How a job's first ranks begin.
pub(crate) enum Start {
    /// A group of one that opens no port.
    Local,
    /// A group of one that newcomers can join. It has a store only if one is set.
    Alone(PeerConfig, Option<StoreSource>),
    Meet(JoinConfig, StoreSource),
}

#[cfg(test)]
impl Start {
    pub fn meeting(self) -> Option<(JoinConfig, StoreSource)> {
        if let Self::Meet(config, source) = self { Some((config, source)) } else { None }
    }
}

/// What a rank needs to meet the others at the start of a job.
#[derive(Clone, Debug)]
pub(crate) struct JoinConfig {
    pub rank: usize,
    pub size: usize,
    /// The launcher's name for the job, if it has one.
    pub job: Option<String>,
    /// Whether the ranks listen for other machines even if they are all on one.
    pub expects_newcomers: bool,
    pub peer: PeerConfig,
}

/// What a rank needs to connect to the others, however it joins them.
#[derive(Clone, Debug)]
pub(crate) struct PeerConfig {
    pub transport: Transport,
    pub links: LinkSettings,
    pub credentials: JobCredentials,
    /// What the credentials were made from. `collectix status` proves itself with the same.
    pub token: Option<Secret>,
    pub tls_folder: Option<PathBuf>,
    pub network: Network,
    /// These three are as in [`PeerInfo`].
    pub memory_domain: Option<u64>,
    pub core_domain: Option<u64>,
    pub cores: usize,
    /// Whether frames over TCP have checksums, if the user has said.
    pub checksums: Option<bool>,
    /// Whether survivors need a majority even if all the others seem to be dead.
    pub requires_majority: bool,
    pub launcher_store: Option<LauncherStore>,
    pub topology: TopologyFile,
}

impl PeerConfig {
    /// Opens the port of the process with this key, and says what the others must know of it.
    pub fn listen(&self, reach: Reach, key: u64) -> Result<(TcpListener, PeerInfo), String> {
        let (listener, endpoint) = self.network.listen(reach).map_err(|error| files::describe(&error))?;
        if endpoint.addresses.is_empty() {
            return Err("its host has no address but loopback: set COLLECTIX_ADDRESS".into());
        }
        let (memory_domain, core_domain) = (self.memory_domain, self.core_domain);
        Ok((
            listener,
            PeerInfo {
                endpoint,
                rails: self.network.rails(),
                key,
                memory_domain,
                core_domain,
                cores: self.cores,
                node: self.topology.node,
            },
        ))
    }

    /// The same for a job that meets at this store.
    pub fn at(mut self, source: Option<&StoreSource>) -> Self {
        if let Some(StoreSource::Id(id)) = source {
            self.credentials.secret = self.credentials.secret.derive(&id.secret);
        }
        self
    }
}

impl Settings {
    /// It reads the TLS files and lists the interfaces, so it may block.
    pub fn start(&self, environment: &Environment) -> Result<Start> {
        let peer = self.peer_config(environment)?;
        let expects =
            environment.or(self.expects_newcomers, "COLLECTIX_EXPECT_NEWCOMERS", "0 or 1", switch)?;
        let expects_newcomers = expects == Some(true);
        match self.identity(environment)? {
            Some((rank, size, launcher)) => {
                let source = self.store_source(environment, size, &launcher, &peer.network)?;
                let peer = peer.at(Some(&source));
                Ok(Start::Meet(JoinConfig { rank, size, job: launcher.job, expects_newcomers, peer }, source))
            }
            None if expects_newcomers => {
                let source = self.stated_store(environment, &peer.network)?;
                Ok(Start::Alone(peer.at(source.as_ref()), source))
            }
            None => Ok(Start::Local),
        }
    }

    pub(super) fn peer_config(&self, environment: &Environment) -> Result<PeerConfig> {
        let transport = Transport::read(self.transport, environment)?;
        let (network, tls) = (self.network(environment)?, self.tls_config(environment)?);
        let checksums = environment.or(None, "COLLECTIX_CHECKSUM", "0 or 1", switch)?;
        let majority = environment.or(None, "COLLECTIX_QUORUM", "survivors or majority", is_majority)?;
        let token = self.token(environment);
        Ok(PeerConfig {
            transport,
            links: LinkSettings::read(transport.required_link(), tls.is_some(), environment)?,
            credentials: JobCredentials { secret: token.clone().unwrap_or_default(), tls },
            token,
            tls_folder: self.tls_folder(environment),
            network,
            memory_domain: host::memory_domain(interfaces::machine())
                .filter(|_| transport.may_share_memory()),
            core_domain: host::core_domain(),
            cores: cores(),
            checksums,
            requires_majority: majority == Some(true),
            launcher_store: self.launcher_store(environment)?,
            topology: self.topology_file(environment)?,
        })
    }

    pub fn token(&self, environment: &Environment) -> Option<Secret> {
        let derive = |token: String| Secret::default().derive(token.as_bytes());
        self.token.clone().or_else(|| environment.text("COLLECTIX_TOKEN").map(derive))
    }

    fn tls_folder(&self, environment: &Environment) -> Option<PathBuf> {
        self.tls.clone().or_else(|| environment.text("COLLECTIX_TLS").map(PathBuf::from))
    }

    pub fn tls_config(&self, environment: &Environment) -> Result<Option<TlsConfig>> {
        let load = |folder: PathBuf| {
            TlsConfig::load(&folder)
                .map_err(|why| invalid(format!("COLLECTIX_TLS={}: {why}", folder.display())))
        };
        self.tls_folder(environment).map(load).transpose()
    }

    pub(super) fn identity(&self, environment: &Environment) -> Result<Option<(usize, usize, Launcher)>> {
        let launcher = Launcher::detect(environment);
        let read = |own, launchers| -> Result<Option<(&str, usize)>> {
            let Some(name) = first_set(environment, &[own]).or(launchers) else { return Ok(None) };
            Ok(environment.number(name)?.map(|number| (name, number)))
        };
        let (rank, size) = match self.rank {
            Some((rank, size)) => (Some(("RANK", rank)), Some(("WORLD_SIZE", size))),
            None => (read("RANK", launcher.rank)?, read("WORLD_SIZE", launcher.size)?),
        };
        let ((rank_name, rank), (size_name, size)) = match (rank, size) {
            (None, None) => match hint(environment, "LOCAL_WORLD_SIZE") {
                Some(local @ 2..) => {
                    return Err(invalid(format!(
                        "LOCAL_WORLD_SIZE={local} is set, but RANK and WORLD_SIZE are not"
                    )));
                }
                _ => return Ok(None),
            },
            (None, Some((_, 1))) => return Ok(None),
            (Some((name, rank)), None) => {
                let advice = launcher.missing_size.map(|advice| format!(": {advice}")).unwrap_or_default();
                return Err(invalid(format!("{name}={rank} is set, but WORLD_SIZE is not{advice}")));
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
        let mut launcher = launcher.for_rank(rank, size, environment);
        // A program that places its ranks itself also says where they meet.
        if self.rank.is_some() {
            launcher = Launcher { job: launcher.size.and(launcher.job), ..Launcher::default() };
        }
        Ok((size > 1).then_some((rank, size, launcher)))
    }

    pub fn network(&self, environment: &Environment) -> Result<Network> {
        let names = self.interface.clone().or_else(|| environment.text("COLLECTIX_INTERFACE"));
        let addresses_of = |names: String| {
            interfaces::addresses_of(&names)
                .map_err(|why| invalid(format!("COLLECTIX_INTERFACE={names}: {why}")))
        };
        let interfaces = names.map(addresses_of).transpose()?.unwrap_or_default();
        let count = |text: &str| parse(text).filter(|count| (1..=MAX_CONNECTIONS).contains(count));
        let expected = format!("a number from 1 to {MAX_CONNECTIONS}");
        let connections = environment.or(None, "COLLECTIX_CONNECTIONS", &expected, count)?.unwrap_or(1);
        let address = |text: &str| parse(&url::unbracket(text));
        let advertised = environment.or(self.address, "COLLECTIX_ADDRESS", "an IP address", address)?;
        if let Some(address) = advertised.filter(IpAddr::is_unspecified) {
            return Err(invalid(format!(
                "COLLECTIX_ADDRESS={address} is no address that other ranks could call"
            )));
        }
        if advertised.is_some() && interfaces.len() > 1 {
            return Err(invalid(
                "COLLECTIX_ADDRESS is one address, but COLLECTIX_INTERFACE names several interfaces",
            ));
        }
        let ports =
            environment.or(self.ports.clone(), "COLLECTIX_PORTS", "a range like 29600-29607", port_range)?;
        if let Some(ports) = ports.as_ref().filter(|ports| ports.is_empty() || ports.contains(&0)) {
            let (first, last) = (ports.start(), ports.end());
            return Err(invalid(format!(
                "COLLECTIX_PORTS={first}-{last} is not a rising range from 1 to 65535"
            )));
        }
        Ok(Network { interfaces, advertised, ports, connections })
    }
}

/// Whether a launcher has given this process a rank, even a malformed one.
pub(crate) fn has_rank() -> bool {
    let environment = Environment::capture();
    environment.text("RANK").is_some() || Launcher::detect(&environment).rank.is_some()
}

fn is_majority(quorum: &str) -> Option<bool> {
    match &*quorum.to_ascii_lowercase() {
        "survivors" => Some(false),
        "majority" => Some(true),
        _ => None,
    }
}

pub(super) fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(parse(first.trim())?..=parse(last.trim())?)
}

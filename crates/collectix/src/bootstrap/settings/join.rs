//! Works out this process's rank and how it connects, from the builder, the variables and the launcher.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::launcher::{Launcher, first_set, hint};
use super::{Settings, Transport, check_size};
use crate::bootstrap::store_source::StoreSource;
use crate::error::Result;
use crate::net::tls::TlsConfig;
use crate::net::{Network, interfaces};
use crate::platform::environment::{Environment, invalid, parse, switch};
use crate::secret::Secret;
use crate::store::url;
use crate::transport::auth::JobCredentials;

/// What a rank needs to connect to the others.
#[derive(Clone, Debug)]
pub(crate) struct JoinConfig {
    pub rank: usize,
    pub size: usize,
    /// The launcher's name for the job, if it has one.
    pub job: Option<String>,
    pub transport: Transport,
    pub credentials: JobCredentials,
    /// What the credentials were made from. `collectix status` proves itself with the same.
    pub token: Option<Secret>,
    pub tls_folder: Option<PathBuf>,
    pub network: Network,
    /// Whether frames over TCP have checksums, if the user has said.
    pub checksums: Option<bool>,
    /// Whether survivors need a majority even if all the others seem to be dead.
    pub requires_majority: bool,
}

impl Settings {
    /// Returns nothing for a group of one. It reads the TLS files and lists the interfaces, so it may block.
    pub fn join_config(&self, environment: &Environment) -> Result<Option<(JoinConfig, StoreSource)>> {
        let transport = environment.or(self.transport, "COLLECTIX_TRANSPORT", "auto, shm or tcp", parse)?;
        let network = self.network(environment)?;
        let tls = self.tls_config(environment)?;
        let checksums = environment.or(None, "COLLECTIX_CHECKSUM", "0 or 1", switch)?;
        let majority = environment.or(None, "COLLECTIX_QUORUM", "survivors or majority", is_majority)?;
        let Some((rank, size, launcher)) = self.identity(environment)? else { return Ok(None) };
        let source = self.store_source(environment, size, &launcher, &network)?;
        let token = self.token(environment);
        let mut secret = token.clone().unwrap_or_default();
        if let StoreSource::Id(id) = &source {
            secret = secret.derive(&id.secret);
        }
        Ok(Some((
            JoinConfig {
                rank,
                size,
                job: launcher.job,
                transport: transport.unwrap_or_default(),
                credentials: JobCredentials { secret, tls },
                token,
                tls_folder: self.tls_folder(environment),
                network,
                checksums,
                requires_majority: majority == Some(true),
            },
            source,
        )))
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

    fn identity(&self, environment: &Environment) -> Result<Option<(usize, usize, Launcher)>> {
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
    environment.text("RANK").is_some() || Launcher::detect(&environment).rank.is_some()
}

fn is_majority(quorum: &str) -> Option<bool> {
    match &*quorum.to_ascii_lowercase() {
        "survivors" => Some(false),
        "majority" => Some(true),
        _ => None,
    }
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(parse(first.trim())?..=parse(last.trim())?)
}

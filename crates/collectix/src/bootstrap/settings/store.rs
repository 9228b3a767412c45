//! Works out the store at which the ranks meet, from the builder, the variables and the launcher.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::Settings;
use super::launcher::Launcher;
use crate::bootstrap::master::Master;
use crate::bootstrap::store_source::StoreSource;
use crate::error::Result;
use crate::net::{LOOPBACK, Network};
use crate::platform::environment::{Environment, invalid, parse, switch};
use crate::store::url::{self, Location, Url, master_variables};

/// The master port under a launcher that gives its job no number. It is PyTorch's too.
const USUAL_PORT: u16 = 29500;
/// A job's number picks its master port from these. Their count is prime, and they lie below the ephemeral ports.
const JOB_PORTS: RangeInclusive<u16> = 20000..=29972;

/// Where the builder says that the ranks meet.
#[derive(Clone)]
pub(crate) enum StoreChoice {
    Master(String, u16),
    Url(String),
    Source(StoreSource),
}

impl Settings {
    pub(super) fn store_source(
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
        let stated_local_size =
            if self.rank.is_none() { environment.number("LOCAL_WORLD_SIZE")? } else { None };
        let is_one_machine = stated_local_size.or(launcher.local_size) == Some(size);
        let mut is_host_given = true;
        if url.location == Location::Env {
            let (host, port) = master_variables(environment)?;
            // A rank with a `/tmp` of its own does not see the folder.
            if let (None, None, true, Some(folder)) = (&host, port, is_one_machine, &launcher.scratch)
                && folder.is_dir()
            {
                let file = folder.join(format!("collectix-{}", launcher.job_number.unwrap_or(0)));
                return Ok(StoreSource::Named(Url { location: Location::File(file), ..url }));
            }
            let missing = |name| {
                invalid(format!("there are {size} ranks, but {name} is not set to say where rank 0 listens"))
            };
            is_host_given = host.is_some();
            let host = match host {
                Some(host) => host,
                None if is_one_machine => LOOPBACK.to_string(),
                None => launcher.first_node(environment)?.ok_or_else(|| missing("MASTER_ADDR"))?,
            };
            // Two jobs' numbers may pick the same port, so each job gets a prefix.
            let own_prefix = launcher.job_number.filter(|_| port.is_none()).map(|job| format!("job-{job}"));
            url.prefix = url.prefix.or(own_prefix);
            let port =
                port.or_else(|| default_port(launcher, network)).ok_or_else(|| missing("MASTER_PORT"))?;
            url.location = Location::Tcp { host, port };
        }
        Ok(match url {
            Url { location: Location::Tcp { port, .. }, .. } if agent_port(environment) == Some(port) => {
                StoreSource::Agent(url)
            }
            Url { location: Location::Tcp { mut host, port }, prefix, is_external: false } => {
                // Only the user's own count overrides an address. Ranks that a launcher started on one machine
                // may each have moved into a network namespace.
                if stated_local_size == Some(size) && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
                    host = LOOPBACK.to_string();
                }
                let is_first_node = !is_host_given && !is_one_machine;
                let slurm_node = launcher.slurm_node.clone().filter(|_| is_first_node);
                let job = launcher.job.clone();
                StoreSource::Master(Master {
                    host,
                    port,
                    prefix,
                    job,
                    may_be_local: is_one_machine,
                    slurm_node,
                    node_addresses: Default::default(),
                })
            }
            url => StoreSource::Named(url),
        })
    }
}

/// The port on which torchrun's agent already serves a store.
fn agent_port(environment: &Environment) -> Option<u16> {
    switch(&environment.text("TORCHELASTIC_USE_AGENT_STORE")?)?
        .then(|| parse(&environment.text("MASTER_PORT")?))?
}

fn default_port(launcher: &Launcher, network: &Network) -> Option<u16> {
    launcher.rank?;
    let mut ports = match (network.ports.clone(), launcher.job_number) {
        (None, None) => return Some(USUAL_PORT),
        (ports, _) => ports.unwrap_or(JOB_PORTS),
    };
    ports.nth(launcher.job_number.unwrap_or(0) % ports.len())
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

//! Reads the job's topology file, and finds this host in it.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use collectix_core::network::Network;

use super::Settings;
use crate::error::Result;
use crate::net::interfaces;
use crate::platform::environment::{Environment, invalid};
use crate::platform::files;

/// What this process knows from the job's topology file. It is empty if there is none.
#[derive(Clone, Debug, Default)]
pub(crate) struct TopologyFile {
    pub network: Option<Arc<Network>>,
    /// The ranks compare this.
    pub digest: Option<u64>,
    /// This host's place in the file, if that lists the hosts.
    pub node: Option<u32>,
}

/// What a topology file may know a host by.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct HostIdentity {
    /// Equal for processes that share their network interfaces.
    pub machine: u64,
    /// What `hostname` prints.
    pub name: String,
    /// The one that is likeliest to carry the job's traffic comes first.
    pub addresses: Vec<IpAddr>,
}

impl Settings {
    /// It reads the file and lists the interfaces, so it may block.
    pub(super) fn topology_file(&self, environment: &Environment) -> Result<TopologyFile> {
        let variable = || environment.text("COLLECTIX_TOPOLOGY").map(Into::into);
        let Some(path) = self.topology.clone().unwrap_or_else(variable) else {
            return Ok(TopologyFile::default());
        };
        TopologyFile::load(&path, &self.host_identity(environment)?)
            .map_err(|why| invalid(format!("COLLECTIX_TOPOLOGY={}: {why}", path.display())))
    }

    pub fn host_identity(&self, environment: &Environment) -> Result<HostIdentity> {
        let network = self.network(environment)?;
        let mut addresses = Vec::from_iter(network.advertised.into_iter().chain(network.interfaces));
        // A host whose interfaces cannot be listed still has its name.
        addresses.extend(interfaces::outward().unwrap_or_default());
        let name = gethostname::gethostname().to_string_lossy().into_owned();
        Ok(HostIdentity { machine: interfaces::machine(), name, addresses })
    }
}

impl TopologyFile {
    fn load(path: &Path, host: &HostIdentity) -> Result<Self, String> {
        let network = Network::decode(&std::fs::read(path).map_err(|error| files::describe(&error))?)?;
        let node = network.find_host(&host.name, &host.addresses)?.map(|node| node as u32);
        Ok(Self { digest: Some(network.digest()), network: Some(Arc::new(network)), node })
    }
}

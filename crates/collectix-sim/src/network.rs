//! The model of a cluster, and the route between any two of its ranks.

use std::path::Path as FilePath;
use std::str::FromStr;
use std::sync::Arc;

use collectix_core::network::{self, Ends, Link, Tier};
use collectix_core::topology::Location;

use crate::time::Time;
use crate::{Error, ErrorKind};

/// The hosts, racks, links and devices of a simulated cluster. Ranks fill the hosts in order, and hosts
/// the racks.
///
/// The ranks choose their algorithms for it, as if `COLLECTIX_TOPOLOGY` named its file. Take a
/// [preset](Self::preset), or describe how yours differs from one in TOML:
///
/// ```
/// let network: collectix_sim::Network = r#"
///     preset = "ethernet"
///     ranks_per_host = 4
///
///     [network]
///     bandwidth = "100 Gbit/s"
///     latency = "5 us"
///
///     [rack]
///     hosts = 16
///     oversubscription = "3:1"
/// "#.parse()?;
/// # Ok::<(), collectix_sim::Error>(())
/// ```
///
/// The default is the `ethernet` preset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub(crate) model: Arc<network::Network>,
}

/// The route from one rank to another.
pub(crate) struct Path {
    pub tier: Tier,
    pub latency: Time,
    pub jitter: Time,
    /// The index among the model's links, if the topology file has an entry for this route.
    pub link: Option<usize>,
}

impl Network {
    /// The names of the presets.
    pub const PRESETS: &[&str] = network::Network::PRESETS;

    /// A typical cluster. The figures are round ones for its kind, and not measured on any.
    ///
    /// | name | between hosts | ranks a host | racks |
    /// | --- | --- | --- | --- |
    /// | `ethernet`, the default | 25 Gbit/s, 15 µs | 8 | 32 hosts, 2:1 |
    /// | `infiniband` | 400 Gbit/s, 2 µs | 8 | 32 hosts, 1:1 |
    /// | `gigabit` | 1 Gbit/s, 50 µs | 1 | 48 hosts, 4:1 |
    pub fn preset(name: &str) -> Result<Self, Error> {
        Self::of(network::Network::preset(name))
    }

    /// Reads a topology file.
    pub fn load(file: impl AsRef<FilePath>) -> Result<Self, Error> {
        let file = file.as_ref();
        let bytes = std::fs::read(file).map_err(|error| Error::new(ErrorKind::System, error.to_string()));
        let network = bytes.and_then(|bytes| Self::of(network::Network::decode(&bytes)));
        network.map_err(|error| error.within(file.display()))
    }

    /// The same network, on which links take no time to open, as for a job that has warmed up.
    #[must_use]
    pub fn warm(mut self) -> Self {
        let model = Arc::make_mut(&mut self.model);
        (model.host.connect, model.network.connect) = (0, 0);
        self
    }

    fn of(model: Result<network::Network, String>) -> Result<Self, Error> {
        Ok(Self { model: Arc::new(model.map_err(Error::settings)?) })
    }

    /// Refuses a number of ranks that does not suit the topology file.
    pub(crate) fn check(&self, ranks: usize) -> Result<(), Error> {
        let hosts = self.host_of(ranks - 1) + 1;
        let fits = match self.model.listed_hosts() {
            Some(listed) if listed < hosts => Err(format!(
                "they need {hosts} hosts, and it lists {listed}; add nodes, or raise its ranks_per_host"
            )),
            _ => self.model.check_ends(ranks, hosts),
        };
        fits.map_err(|why| Error::settings(format!("the topology file does not fit {ranks} ranks: {why}")))
    }

    /// The host of a rank.
    pub(crate) fn host_of(&self, rank: usize) -> usize {
        rank / self.model.ranks_per_host
    }

    pub(crate) fn location_of(&self, rank: usize) -> Location {
        let host = self.host_of(rank);
        Location { node: Some(host as u32), ..Location::on(host as u64) }
    }

    pub(crate) fn tier(&self, from: usize, to: usize) -> &Tier {
        if self.host_of(from) == self.host_of(to) { &self.model.host } else { &self.model.network }
    }

    pub(crate) fn path(&self, from: usize, to: usize) -> Path {
        let (model, low, high) = (&*self.model, from.min(to), from.max(to));
        let (tier, hosts) = (*self.tier(from, to), (self.host_of(low), self.host_of(high)));
        let detour = if model.rack_of(hosts.0) == model.rack_of(hosts.1) { 0 } else { model.rack_latency() };
        let ends = [Ends::Ranks(low, high), Ends::Hosts(hosts.0, hosts.1)];
        let link = ends.into_iter().find_map(|ends| model.find_link(ends));
        let Link { latency, jitter, .. } = link.map(|link| model.links()[link].1).unwrap_or_default();
        let latency = latency.unwrap_or(tier.latency.saturating_add(detour));
        Path { tier, latency, jitter: jitter.unwrap_or(tier.jitter), link }
    }
}

/// Reads the text of a topology file.
impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::of(text.parse())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_has_the_latency_of_its_tier_its_racks_or_its_own_link() {
        let text = "preset = 'infiniband'\nranks_per_host = 4\nrack.hosts = 2\nlink = { hosts = [0, 3], latency = '1 ms' }";
        let network: Network = text.parse().unwrap();
        assert_eq!([1, 4, 8, 12].map(|to| network.path(to, 0).latency), [200, 2_000, 2_500, 1_000_000]);
    }

    #[test]
    fn a_missing_file_is_named() {
        let error = Network::load("no-such-topology.toml").unwrap_err();
        assert!(error.to_string().starts_with("no-such-topology.toml: "), "{error}");
    }
}

//! The model of a cluster.

mod file;
#[cfg(test)]
mod tests;
mod units;

use std::path::Path as FilePath;
use std::str::FromStr;

use collectix_core::frame::GRAIN;
use collectix_core::text;
use rustc_hash::FxHashMap;

use crate::time::Time;
use crate::{Error, ErrorKind};

const MICROSECOND: Time = 1_000;

/// The hosts, racks, links and devices of a simulated cluster. Ranks fill the hosts in order, and hosts
/// the racks.
///
/// Take a [preset](Self::preset), or describe how yours differs from one in TOML:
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
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    ranks_per_host: usize,
    /// Within a host. The bandwidth is each rank's own.
    host: Tier,
    /// Between hosts. The bandwidth is shared by a host's ranks.
    network: Tier,
    rack: Rack,
    pub(crate) device: DeviceRates,
    pub(crate) links: Vec<Link>,
    /// The index in `links` of the link between two ends.
    link_index: FxHashMap<Ends, usize>,
}

/// A bandwidth in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate(f64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tier {
    latency: Time,
    jitter: Time,
    pub bandwidth: Rate,
    /// What the sender spends on each frame.
    pub overhead: Time,
    /// What opening a link takes beyond a round trip. If it is zero, links open at once.
    pub connect: Time,
    /// How many bytes a link holds that have not been read.
    pub buffer: usize,
    longest_frame: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Rack {
    hosts: usize,
    oversubscription: f64,
    /// What leaving the rack adds.
    latency: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeviceRates {
    pub to_host: Rate,
    pub to_device: Rate,
    pub latency: Time,
}

/// The two ends of a link, the lower first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ends {
    Ranks(usize, usize),
    Hosts(usize, usize),
}

/// How one link differs from its tier.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Link {
    latency: Option<Time>,
    jitter: Option<Time>,
    pub bandwidth: Option<Rate>,
}

/// The route from one rank to another.
pub(crate) struct Path {
    pub tier: Tier,
    pub latency: Time,
    pub jitter: Time,
    /// The index in `links`, if the topology file has an entry for this route.
    pub link: Option<usize>,
}

impl Network {
    /// The names of the presets.
    pub const PRESETS: &[&str] = &["ethernet", "infiniband", "gigabit"];

    /// A typical cluster. The figures are round ones for its kind, and not measured on any.
    ///
    /// | name | between hosts | ranks a host | racks |
    /// | --- | --- | --- | --- |
    /// | `ethernet`, the default | 25 Gbit/s, 15 µs | 8 | 32 hosts, 2:1 |
    /// | `infiniband` | 400 Gbit/s, 2 µs | 8 | 32 hosts, 1:1 |
    /// | `gigabit` | 1 Gbit/s, 50 µs | 1 | 48 hosts, 4:1 |
    pub fn preset(name: &str) -> Result<Self, Error> {
        let mut preset = Self::default();
        let (network, rack) = (&mut preset.network, &mut preset.rack);
        match &*name.trim().to_lowercase() {
            "ethernet" => {}
            "infiniband" => {
                (network.bandwidth, network.latency) = (Rate::gigabits(400.0), 2 * MICROSECOND);
                (network.jitter, network.overhead) = (200, 200);
                (rack.oversubscription, rack.latency) = (1.0, 500);
            }
            "gigabit" => {
                (network.bandwidth, network.latency) = (Rate::gigabits(1.0), 50 * MICROSECOND);
                (network.jitter, preset.ranks_per_host) = (10 * MICROSECOND, 1);
                *rack = Rack { hosts: 48, oversubscription: 4.0, latency: 20 * MICROSECOND };
            }
            _ => {
                let names = Self::PRESETS.join(", ");
                return Err(Error::settings(format!("there is no preset \"{name}\"; there are {names}")));
            }
        }
        Ok(preset)
    }

    /// Reads a topology file.
    pub fn load(file: impl AsRef<FilePath>) -> Result<Self, Error> {
        let file = file.as_ref();
        let bytes = std::fs::read(file).map_err(|error| Error::new(ErrorKind::System, error.to_string()));
        bytes.and_then(|bytes| text::decode(&bytes).0.parse()).map_err(|error| error.within(file.display()))
    }

    /// The same network, on which links take no time to open, as for a job that has warmed up.
    #[must_use]
    pub fn warm(mut self) -> Self {
        (self.host.connect, self.network.connect) = (0, 0);
        self
    }

    /// The host of a rank.
    pub(crate) fn host_of(&self, rank: usize) -> usize {
        rank / self.ranks_per_host
    }

    pub(crate) fn rack_of(&self, host: usize) -> usize {
        host / self.rack.hosts
    }

    /// What a rack can send to the others, and receive from them.
    pub(crate) fn uplink(&self) -> Rate {
        Rate(self.network.bandwidth.0 * self.rack.hosts as f64 / self.rack.oversubscription)
    }

    pub(crate) fn tier(&self, from: usize, to: usize) -> &Tier {
        if self.host_of(from) == self.host_of(to) { &self.host } else { &self.network }
    }

    pub(crate) fn path(&self, from: usize, to: usize) -> Path {
        let (low, high) = (from.min(to), from.max(to));
        let (tier, hosts) = (*self.tier(from, to), (self.host_of(low), self.host_of(high)));
        let detour = if self.rack_of(hosts.0) == self.rack_of(hosts.1) { 0 } else { self.rack.latency };
        let ends = [Ends::Ranks(low, high), Ends::Hosts(hosts.0, hosts.1)];
        let link = ends.iter().find_map(|ends| self.link_index.get(ends)).copied();
        let Link { latency, jitter, .. } = link.map(|link| self.links[link]).unwrap_or_default();
        let latency = latency.unwrap_or(tier.latency.saturating_add(detour));
        Path { tier, latency, jitter: jitter.unwrap_or(tier.jitter), link }
    }
}

/// The `ethernet` preset.
impl Default for Network {
    fn default() -> Self {
        let pcie = Rate::gigabits(200.0);
        Self {
            ranks_per_host: 8,
            host: Tier {
                latency: 200,
                jitter: 50,
                bandwidth: Rate::gigabits(80.0),
                overhead: 50,
                connect: 200 * MICROSECOND,
                buffer: 1 << 20,
                longest_frame: 256 << 10,
            },
            network: Tier {
                latency: 15 * MICROSECOND,
                jitter: 2 * MICROSECOND,
                bandwidth: Rate::gigabits(25.0),
                overhead: 2 * MICROSECOND,
                connect: 200 * MICROSECOND,
                buffer: 4 << 20,
                longest_frame: 64 << 10,
            },
            rack: Rack { hosts: 32, oversubscription: 2.0, latency: 2 * MICROSECOND },
            device: DeviceRates { to_host: pcie, to_device: pcie, latency: 10 * MICROSECOND },
            links: Vec::new(),
            link_index: FxHashMap::default(),
        }
    }
}

/// Reads the text of a topology file.
impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        file::parse(text)
    }
}

impl Rate {
    fn gigabits(count: f64) -> Self {
        Self(count * 1e9 / 8.0)
    }

    pub fn time_for(self, bytes: usize) -> Time {
        (bytes as f64 * 1e9 / self.0).round() as Time
    }
}

impl Tier {
    /// The longest payload of a frame. Several fit the buffer, so that the link never runs dry.
    pub fn segment(&self) -> usize {
        self.longest_frame.min(self.buffer / 4 / GRAIN * GRAIN)
    }
}

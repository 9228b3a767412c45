//! A cluster as a topology file describes it. The simulator builds its links from this, and the cost model its estimates.
//!
//! Hosts are numbered from 0. If the file lists them as nodes, a host's number is its place in that list.

mod file;
#[cfg(test)]
mod tests;
mod units;

use std::net::IpAddr;

use serde::Serialize;

use crate::dtype::GRAIN;
use crate::hash::stable_hash;

/// A time in nanoseconds.
pub type Nanos = u64;

const MICROSECOND: Nanos = 1_000;

/// The hosts, racks, links and devices of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Network {
    /// How many simulated ranks each host runs.
    pub ranks_per_host: usize,
    /// Within a host. The bandwidth is each rank's own.
    pub host: Tier,
    /// Between hosts. The bandwidth is shared by a host's ranks.
    pub network: Tier,
    rack: Rack,
    /// Between a host and its devices.
    pub device: DeviceRates,
    /// Empty if the file does not list its hosts.
    nodes: Vec<Node>,
    /// One for each rack of the nodes.
    uplinks: Vec<Rate>,
    /// Sorted by their ends.
    links: Vec<(Ends, Link)>,
}

/// A bandwidth in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rate(pub f64);

/// The longest payload of a frame, over TCP and in the simulator. It is long enough to make a system call cheap, and short
/// enough to be reduced from the cache.
pub const LONGEST_FRAME: usize = 256 << 10;
/// What Linux hands to a network interface at once: as many TCP segments of 1448 bytes as fit in 64 KiB.
const OFFLOADED_PACKET: usize = 45 * 1448;

/// What all links of one kind have in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Tier {
    /// How long a frame travels once it has left.
    pub latency: Nanos,
    /// The most that is added to the latency.
    pub jitter: Nanos,
    /// In each direction.
    pub bandwidth: Rate,
    /// What the sender spends on each packet.
    pub overhead: Nanos,
    /// What opening a link takes beyond a round trip. If it is zero, links open at once.
    pub connect: Nanos,
    /// How many bytes a link holds that have not been read.
    pub buffer: usize,
    /// How many bytes a rate limiter lets through at once after the link has stood idle.
    pub burst: usize,
    /// The most bytes that leave at once. A longer frame is cut into packets.
    pub packet: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Rack {
    hosts: usize,
    oversubscription: f64,
    /// What leaving the rack adds.
    latency: Nanos,
}

/// The speed of copies to and from a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DeviceRates {
    /// From the device.
    pub to_host: Rate,
    /// From the host.
    pub to_device: Rate,
    /// What each copy takes beyond its bytes.
    pub latency: Nanos,
}

/// A host that the file lists. It has a name, an address or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Node {
    /// In lower case.
    name: Option<String>,
    address: Option<IpAddr>,
    rack: usize,
    /// Present if its interface differs from the others.
    bandwidth: Option<Rate>,
}

/// The two ends of a link, the lower first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Ends {
    /// Two ranks.
    Ranks(usize, usize),
    /// Any ranks of two hosts.
    Hosts(usize, usize),
}

/// How one link differs from its tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Link {
    /// In place of the tier's, and of what leaving a rack adds.
    pub latency: Option<Nanos>,
    /// In place of the tier's.
    pub jitter: Option<Nanos>,
    /// A limit besides those of the interfaces and uplinks.
    pub bandwidth: Option<Rate>,
}

impl Network {
    /// The names of the presets.
    pub const PRESETS: &[&str] = &["ethernet", "infiniband", "gigabit"];

    /// A typical cluster. The figures are round ones for its kind, and not measured on any.
    pub fn preset(name: &str) -> Result<Self, String> {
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
                return Err(format!("there is no preset \"{name}\"; there are {}", Self::PRESETS.join(", ")));
            }
        }
        Ok(preset)
    }

    /// Equal for files that mean the same, however they are written.
    pub fn digest(&self) -> u64 {
        stable_hash(serde_json::to_vec(self).expect("a network is plain data").into_iter().map(u64::from))
    }

    /// The number of the host that has this name and these addresses. Returns nothing if the file lists no hosts.
    ///
    /// The name decides if exactly one node has it. Otherwise an address does.
    pub fn find_host(&self, name: &str, addresses: &[IpAddr]) -> Result<Option<usize>, String> {
        let (lower, nodes) = (Some(name.to_lowercase()), self.nodes.iter().zip(0..));
        let mut named = nodes.clone().filter(|(node, _)| node.name == lower);
        let only_named = named.next().filter(|_| named.next().is_none());
        let addressed = |&address| nodes.clone().find(|(node, _)| node.address == Some(address));
        match only_named.or_else(|| addresses.iter().find_map(addressed)) {
            None if !self.nodes.is_empty() => {
                let addresses: String = addresses.iter().map(|address| format!(", {address}")).collect();
                Err(format!(
                    "no [[node]] is this host ({}{addresses}): add one, or probe again",
                    name.escape_debug()
                ))
            }
            found => Ok(found.map(|(_, host)| host)),
        }
    }

    /// Refuses a job of so many ranks and hosts if a link names one that it does not have. A file that lists its hosts
    /// may have more of them than the job uses.
    pub fn check_ends(&self, ranks: usize, hosts: usize) -> Result<(), String> {
        for &(ends, _) in &self.links {
            let (what, named, count) = match ends {
                Ends::Ranks(_, high) => ("rank", high, ranks),
                Ends::Hosts(_, high) => ("host", high, hosts.max(self.nodes.len())),
            };
            if named >= count {
                return Err(format!("a [[link]] names {what} {named}, but the last {what} is {}", count - 1));
            }
        }
        Ok(())
    }

    /// How many hosts the file lists, if it lists any.
    pub fn listed_hosts(&self) -> Option<usize> {
        Some(self.nodes.len()).filter(|&count| count > 0)
    }

    /// What a host can send to the others, and receive from them.
    #[inline]
    pub fn interface(&self, host: usize) -> Rate {
        self.nodes.get(host).and_then(|node| node.bandwidth).unwrap_or(self.network.bandwidth)
    }

    /// Racks are numbered in the order of their first host.
    #[inline]
    pub fn rack_of(&self, host: usize) -> usize {
        self.nodes.get(host).map_or_else(|| host / self.rack.hosts, |node| node.rack)
    }

    /// What a rack can send to the others, and receive from them.
    #[inline]
    pub fn uplink(&self, rack: usize) -> Rate {
        self.uplinks.get(rack).copied().unwrap_or_else(|| self.usual_uplink(self.rack.hosts))
    }

    /// What leaving a rack adds to the latency.
    #[inline]
    pub fn rack_latency(&self) -> Nanos {
        self.rack.latency
    }

    /// The links that differ from their tier.
    #[inline]
    pub fn links(&self) -> &[(Ends, Link)] {
        &self.links
    }

    /// The index in [`links`](Self::links) of the link between two ends.
    #[inline]
    pub fn find_link(&self, ends: Ends) -> Option<usize> {
        self.links.binary_search_by_key(&ends, |&(ends, _)| ends).ok()
    }

    fn usual_uplink(&self, hosts: usize) -> Rate {
        Rate(self.network.bandwidth.0 * hosts as f64 / self.rack.oversubscription)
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
                burst: 0,
                packet: usize::MAX,
            },
            network: Tier {
                latency: 15 * MICROSECOND,
                jitter: 2 * MICROSECOND,
                bandwidth: Rate::gigabits(25.0),
                overhead: 2 * MICROSECOND,
                connect: 200 * MICROSECOND,
                buffer: 4 << 20,
                burst: 0,
                packet: OFFLOADED_PACKET,
            },
            rack: Rack { hosts: 32, oversubscription: 2.0, latency: 2 * MICROSECOND },
            device: DeviceRates { to_host: pcie, to_device: pcie, latency: 10 * MICROSECOND },
            nodes: Vec::new(),
            uplinks: Vec::new(),
            links: Vec::new(),
        }
    }
}

impl Rate {
    fn gigabits(count: f64) -> Self {
        Self(count * 1e9 / 8.0)
    }

    /// How long these bytes take.
    #[inline]
    pub fn time_for(self, bytes: usize) -> Nanos {
        (bytes as f64 * 1e9 / self.0).round() as Nanos
    }

    /// The nanoseconds that each byte takes.
    pub fn per_byte(self) -> f64 {
        1e9 / self.0
    }
}

impl Tier {
    /// The longest payload of a frame. Several fit the buffer, so that the link never runs dry.
    #[inline]
    pub fn segment(&self) -> usize {
        LONGEST_FRAME.min(self.buffer / 4 / GRAIN * GRAIN)
    }
}

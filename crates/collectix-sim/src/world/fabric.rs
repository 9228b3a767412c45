//! How long a frame takes, given what else is on its way.
//!
//! A frame queues at every part of its route at once, and has left when the busiest part has passed it. A
//! pipe has one frame in those queues at a time, so pipes that meet share the bandwidth evenly.

use crate::network::{Network, Path, Rate};
use crate::time::Time;

/// When each direction of a rank's port, a NIC or a link is next free.
#[derive(Clone, Copy, Default)]
struct Duplex {
    out: Time,
    back: Time,
}

pub struct Fabric {
    pub network: Network,
    ranks: Vec<Duplex>,
    nics: Vec<Duplex>,
    uplinks: Vec<Duplex>,
    /// One for each `[[link]]` of the topology file.
    links: Vec<Duplex>,
}

/// How many times slower than usual the sender and the link are.
#[derive(Clone, Copy)]
pub struct Slowdown {
    pub sender: f64,
    pub link: f64,
}

impl Fabric {
    pub fn new(network: Network, ranks: usize) -> Self {
        let idle = |count| vec![Duplex::default(); count];
        let hosts = network.host_of(ranks - 1) + 1;
        let (racks, links) = (network.rack_of(hosts - 1) + 1, network.links.len());
        Self { ranks: idle(ranks), nics: idle(hosts), uplinks: idle(racks), links: idle(links), network }
    }

    /// Sends a frame now, and returns when the last of it has left.
    pub fn carry(
        &mut self,
        (from, to): (usize, usize),
        path: &Path,
        bytes: usize,
        now: Time,
        slowdown: Slowdown,
    ) -> Time {
        let mut done = now;
        let mut occupy = |free_at: &mut Time, time: Time| {
            *free_at = now.max(*free_at).saturating_add(time);
            done = done.max(*free_at);
        };
        let network = &self.network;
        let overhead = stretch(path.tier.overhead, slowdown.sender);
        let (hosts, usual) =
            ([from, to].map(|rank| network.host_of(rank)), path.tier.bandwidth.time_for(bytes));
        let mut cross = |ends: &mut [Duplex], [from, to]: [usize; 2], time| {
            occupy(&mut ends[from].out, time);
            occupy(&mut ends[to].back, time);
        };
        let racks = hosts.map(|host| network.rack_of(host));
        if hosts[0] == hosts[1] {
            cross(&mut self.ranks, [from, to], usual);
        } else {
            cross(&mut self.nics, hosts, usual);
        }
        if racks[0] != racks[1] {
            cross(&mut self.uplinks, racks, network.uplink().time_for(bytes));
        }
        occupy(&mut self.ranks[from].out, overhead);

        let own = path.link.and_then(|link| Some((link, network.links[link].bandwidth?)));
        let own = own.map_or(0, |(link, rate): (usize, Rate)| {
            let Duplex { out, back } = &mut self.links[link];
            occupy(if from < to { out } else { back }, rate.time_for(bytes));
            rate.time_for(bytes)
        });
        done.max(now.saturating_add(stretch(usual.max(own), slowdown.link)))
    }
}

pub fn stretch(time: Time, factor: f64) -> Time {
    (time as f64 * factor) as Time
}

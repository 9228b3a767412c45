//! How long a frame takes, given what else is on its way.
//!
//! A frame queues at every part of its route at once, and has left when the busiest part has passed it. A
//! pipe has one frame in those queues at a time, so pipes that meet share the bandwidth evenly.

use collectix_core::network::Rate;

use crate::network::{Network, Path};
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
        let racks = (0..hosts).map(|host| network.model.rack_of(host) + 1).max().unwrap_or(0);
        let links = network.model.links().len();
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
        let (model, overhead) = (&*self.network.model, stretch(path.tier.overhead, slowdown.sender));
        let hosts = [from, to].map(|rank| self.network.host_of(rank));
        let mut cross = |ends: &mut [Duplex], [from, to]: [usize; 2], rates: [Rate; 2]| {
            let times = rates.map(|rate| rate.time_for(bytes));
            occupy(&mut ends[from].out, times[0]);
            occupy(&mut ends[to].back, times[1]);
            times
        };
        let usual = match hosts[0] == hosts[1] {
            true => cross(&mut self.ranks, [from, to], [path.tier.bandwidth; 2]),
            false => cross(&mut self.nics, hosts, hosts.map(|host| model.interface(host))),
        };
        let racks = hosts.map(|host| model.rack_of(host));
        if racks[0] != racks[1] {
            cross(&mut self.uplinks, racks, racks.map(|rack| model.uplink(rack)));
        }
        occupy(&mut self.ranks[from].out, overhead);

        let own = path.link.and_then(|link| Some((link, model.links()[link].1.bandwidth?)));
        let own = own.map_or(0, |(link, rate): (usize, Rate)| {
            let Duplex { out, back } = &mut self.links[link];
            occupy(if from < to { out } else { back }, rate.time_for(bytes));
            rate.time_for(bytes)
        });
        done.max(now.saturating_add(stretch(usual[0].max(usual[1]).max(own), slowdown.link)))
    }
}

pub fn stretch(time: Time, factor: f64) -> Time {
    (time as f64 * factor) as Time
}

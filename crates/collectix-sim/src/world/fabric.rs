//! How long a packet takes, given what else is on its way.
//!
//! A packet queues at every part of its route at once, and has passed when the busiest part has passed it. A pipe has
//! only a few packets at a time in the queue of its sender, so the pipes that leave a rank or a host share it evenly.
//! Further on, a pipe has as many as its buffer allows, as in a switch: a busy receiver does not hold up the sender's
//! interface, and the pipes that meet there share it evenly because their buffers are equal.

use collectix_core::network::Rate;

use crate::network::{Network, Path};
use crate::time::Time;

/// How many full packets of a pipe may be queued at its sender when it adds another, as under Linux's TCP Small Queues.
const QUEUED_PACKETS: usize = 2;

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

/// The times of a packet, without its latency.
pub struct Passage {
    /// When the pipe's next packet may start.
    pub next: Time,
    /// When it has passed its whole route.
    pub passed: Time,
}

impl Fabric {
    pub fn new(network: Network, ranks: usize) -> Self {
        let idle = |count| vec![Duplex::default(); count];
        let hosts = network.host_of(ranks - 1) + 1;
        let racks = (0..hosts).map(|host| network.model.rack_of(host) + 1).max().unwrap_or(0);
        let links = network.model.links().len();
        Self { ranks: idle(ranks), nics: idle(hosts), uplinks: idle(racks), links: idle(links), network }
    }

    /// Sends a packet now.
    pub fn carry(
        &mut self,
        (from, to): (usize, usize),
        path: &Path,
        bytes: usize,
        now: Time,
        slowdown: Slowdown,
    ) -> Passage {
        // Returns when a part has passed the packet. Up to a burst, a part makes up for the time that it stood idle.
        let occupy = |free_at: &mut Time, rate: Rate, burst: usize| {
            *free_at =
                now.saturating_sub(rate.time_for(burst)).max(*free_at).saturating_add(rate.time_for(bytes));
            now.max(*free_at)
        };
        let (model, hosts) = (&*self.network.model, [from, to].map(|rank| self.network.host_of(rank)));
        let (ports, [sender, receiver], rates) = match hosts[0] == hosts[1] {
            true => (&mut self.ranks, [from, to], [path.tier.bandwidth; 2]),
            false => (&mut self.nics, hosts, hosts.map(|host| model.interface(host))),
        };
        let left = occupy(&mut ports[sender].out, rates[0], path.tier.burst);
        let mut passed = occupy(&mut ports[receiver].back, rates[1], path.tier.burst);
        let mut slowest = rates[0].0.min(rates[1].0);

        let processor = &mut self.ranks[from].out;
        *processor = now.max(*processor).saturating_add(stretch(path.tier.overhead, slowdown.sender));
        let queued = if bytes == path.tier.packet { rates[0].time_for(QUEUED_PACKETS * bytes) } else { 0 };
        let mut next = left.saturating_sub(queued).max(*processor);

        let racks = hosts.map(|host| model.rack_of(host));
        if racks[0] != racks[1] {
            passed = passed.max(occupy(&mut self.uplinks[racks[0]].out, model.uplink(racks[0]), 0));
            passed = passed.max(occupy(&mut self.uplinks[racks[1]].back, model.uplink(racks[1]), 0));
        }
        if let Some((link, rate)) = path.link.and_then(|link| Some((link, model.links()[link].1.bandwidth?)))
        {
            let Duplex { out, back } = &mut self.links[link];
            passed = passed.max(occupy(if from < to { out } else { back }, rate, 0));
            slowest = slowest.min(rate.0);
        }
        if slowdown.link > 1.0 {
            next = next.max(now.saturating_add(stretch(Rate(slowest).time_for(bytes), slowdown.link)));
        }
        Passage { next, passed: passed.max(left).max(next) }
    }
}

pub fn stretch(time: Time, factor: f64) -> Time {
    (time as f64 * factor) as Time
}

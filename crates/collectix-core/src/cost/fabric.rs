//! The parts of a cluster that messages share: each rank's port to shared memory, each machine's interface, each rack's
//! uplink, and the links that a topology file singles out. Each carries both directions independently.
//!
//! Times are in nanoseconds.

use rustc_hash::FxHashMap;

use crate::frame::Header;
use crate::network::{Ends, Link, Network, Rate, Tier};
use crate::topology::Topology;

/// What is assumed without a topology file. The high overhead keeps an unknown network to algorithms with few messages.
const SHARED_MEMORY: Hop = Hop { latency: 150.0, overhead: 50.0, per_byte: 0.1 }; // 10 GB/s
const NETWORK: Hop = Hop { latency: 5_000.0, overhead: 10_000.0, per_byte: 0.4 }; // 2.5 GB/s
/// Where ranks outnumber cores, each message waits for a context switch.
const CROWDED_OVERHEAD: f64 = 5_000.0;

/// The length of a packet between machines, rounded. The model lets a rank forward each packet, although a real rank
/// waits for a whole frame.
pub const PACKET_BYTES: f64 = 65_536.0;

/// What a message costs that has its route to itself.
#[derive(Clone, Copy, Default)]
pub struct Hop {
    pub latency: f64,
    /// What the sender spends on each packet.
    pub overhead: f64,
    pub per_byte: f64,
}

/// What equally long messages that travel at the same time cost at the busiest part of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// For each byte of a message, at an interface, an uplink or a link.
    pub wire: f64,
    /// The same if each sender had those to itself.
    pub wire_alone: f64,
    /// For each byte of a message, at a port to shared memory.
    pub copy: f64,
    /// For each packet of a message, at the rank of that port.
    pub copy_overhead: f64,
    /// For each packet of a message, at any sender.
    pub overhead: f64,
}

impl Load {
    /// How long messages of this length take to leave.
    pub fn time(self, bytes: f64) -> f64 {
        let packets = (bytes / PACKET_BYTES).ceil().max(1.0);
        let bytes = bytes + packets * Header::SIZE as f64;
        (self.wire * bytes).max(self.copy * bytes + self.copy_overhead * packets).max(self.overhead * packets)
    }

    /// How much earlier the first sender is done than the last, because their packets take turns.
    pub fn stagger(self, bytes: f64) -> f64 {
        let packet = bytes.min(PACKET_BYTES);
        (self.time(packet) - Self { wire: self.wire_alone, ..self }.time(packet)).max(0.0)
    }
}

pub struct Fabric<'a> {
    pub topology: &'a Topology,
    memory: Hop,
    network: Hop,
    rack_latency: f64,
    /// The index in `machines` of each host.
    machine_of: Vec<usize>,
    machines: Vec<Machine>,
    /// The time of a byte on each rack's uplink.
    uplinks: Vec<f64>,
}

struct Machine {
    /// The time of a byte on its interface.
    per_byte: f64,
    rack: usize,
    /// The links of the topology file that end here, sorted by the machine at the other end.
    links: Vec<(usize, Link)>,
}

impl<'a> Fabric<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let file = topology.network().map(|network| &**network);
        let mut fabric = Self {
            topology,
            memory: file.map_or(SHARED_MEMORY, |file| Hop::of(&file.host)),
            network: file.map_or(NETWORK, |file| Hop::of(&file.network)),
            rack_latency: file.map_or(0.0, |file| file.rack_latency() as f64),
            machine_of: Vec::new(),
            machines: Vec::new(),
            uplinks: Vec::new(),
        };
        if topology.is_oversubscribed() {
            fabric.memory.overhead = fabric.memory.overhead.max(CROWDED_OVERHEAD);
        }
        let (mut racks, mut machine_at) = (FxHashMap::default(), FxHashMap::default());
        for (machine, hosts) in topology.machines().enumerate() {
            let node = hosts[0].node.unwrap_or_default() as usize;
            let rack = file.map_or(0, |file| file.rack_of(node));
            let rack = *racks.entry(rack).or_insert_with(|| {
                fabric.uplinks.push(file.map_or(0.0, |file| file.uplink(rack).per_byte()));
                fabric.uplinks.len() - 1
            });
            let per_byte = file.map_or(NETWORK.per_byte, |file| file.interface(node).per_byte());
            fabric.machines.push(Machine { per_byte, rack, links: Vec::new() });
            fabric.machine_of.extend(hosts.iter().map(|_| machine));
            machine_at.insert(node, machine);
        }
        for &(ends, link) in file.map_or(&[][..], Network::links) {
            if let Ends::Hosts(one, other) = ends
                && let (Some(&one), Some(&other)) = (machine_at.get(&one), machine_at.get(&other))
            {
                fabric.machines[one].links.push((other, link));
                fabric.machines[other].links.push((one, link));
            }
        }
        fabric.machines.iter_mut().for_each(|machine| machine.links.sort_by_key(|&(other, _)| other));
        fabric
    }

    /// The route between two ranks.
    pub fn hop(&self, from: usize, to: usize) -> Hop {
        let hosts = [from, to].map(|rank| self.topology.host_of(rank));
        match hosts.map(|host| self.machine_of[host]) {
            _ if hosts[0] == hosts[1] => self.memory,
            [from, to] if from == to => Hop { per_byte: self.memory.per_byte, ..self.network },
            [from, to] => self.between_machines(from, to),
        }
    }

    fn between_machines(&self, from: usize, to: usize) -> Hop {
        let (one, other) = (&self.machines[from], &self.machines[to]);
        let mut hop = Hop { per_byte: one.per_byte.max(other.per_byte), ..self.network };
        if one.rack != other.rack {
            hop.latency += self.rack_latency;
            hop.per_byte = hop.per_byte.max(self.uplinks[one.rack]).max(self.uplinks[other.rack]);
        }
        if let Some(link) = one.link_to(to) {
            hop.latency = link.latency.map_or(hop.latency, |own| own as f64);
            hop.per_byte = hop.per_byte.max(link.bandwidth.map_or(0.0, Rate::per_byte));
        }
        hop
    }
}

impl Hop {
    fn of(tier: &Tier) -> Self {
        let latency = tier.latency as f64 + tier.jitter as f64 / 2.0;
        Self { latency, overhead: tier.overhead as f64, per_byte: tier.bandwidth.per_byte() }
    }
}

impl Machine {
    fn link_to(&self, other: usize) -> Option<Link> {
        Some(self.links[self.links.binary_search_by_key(&other, |&(other, _)| other).ok()?].1)
    }
}

/// Counts the messages that pass through each part of a fabric, as `[out, in]`.
pub struct Traffic<'a> {
    fabric: &'a Fabric<'a>,
    ports: Vec<[usize; 2]>,
    interfaces: Vec<[usize; 2]>,
    uplinks: Vec<[usize; 2]>,
    /// By the machines that send and receive.
    links: FxHashMap<(usize, usize), usize>,
    /// What each rank spends if every message is one packet.
    overheads: Vec<f64>,
    wire_alone: f64,
    stays_in_rack: bool,
}

impl<'a> Traffic<'a> {
    pub fn new(fabric: &'a Fabric) -> Self {
        let (ranks, idle) = (fabric.topology.ranks(), |count| vec![[0; 2]; count]);
        Self {
            fabric,
            ports: idle(ranks),
            interfaces: idle(fabric.machines.len()),
            uplinks: idle(fabric.uplinks.len()),
            links: FxHashMap::default(),
            overheads: vec![0.0; ranks],
            wire_alone: 0.0,
            stays_in_rack: false,
        }
    }

    /// Adds a message between two ranks, and returns its route.
    pub fn send(&mut self, from: usize, to: usize) -> Hop {
        let (fabric, hop) = (self.fabric, self.fabric.hop(from, to));
        let cross = |parts: &mut [[usize; 2]], [from, to]: [usize; 2]| {
            parts[from][0] += usize::from(from != to);
            parts[to][1] += usize::from(from != to);
        };
        self.overheads[from] += hop.overhead;
        let machines @ [one, other] = [from, to].map(|rank| fabric.machine_of[fabric.topology.host_of(rank)]);
        if one == other {
            cross(&mut self.ports, [from, to]);
            return hop;
        }
        self.wire_alone = self.wire_alone.max(hop.per_byte);
        cross(&mut self.interfaces, machines);
        let racks = machines.map(|machine| fabric.machines[machine].rack);
        cross(&mut self.uplinks, racks);
        self.stays_in_rack |= racks[0] == racks[1];
        if fabric.machines[one].link_to(other).is_some() {
            *self.links.entry((one, other)).or_default() += 1;
        }
        hop
    }

    /// Adds a message from each of these ranks to each of the others, without visiting every pair. Returns the longest
    /// latency among them.
    pub fn exchange(&mut self, ranks: &mut [usize]) -> f64 {
        let (fabric, all) = (self.fabric, ranks.len());
        let host = |rank: usize| fabric.topology.host_of(rank);
        let machine = |rank| fabric.machine_of[host(rank)];
        ranks.sort_unstable_by_key(|&rank| (fabric.machines[machine(rank)].rack, host(rank)));
        let mut latency = fabric.hop(ranks[0], ranks[all - 1]).latency;
        let add = |part: &mut [usize; 2], messages| *part = part.map(|count| count + messages);

        let machines = Vec::from_iter(ranks.chunk_by(|&one, &other| machine(one) == machine(other)));
        let mut sizes = Vec::from_iter(machines.iter().map(|ranks| (machine(ranks[0]), ranks.len())));
        sizes.sort_unstable();
        for on_machine in machines {
            let (here, count) = (machine(on_machine[0]), on_machine.len());
            add(&mut self.interfaces[here], count * (all - count));
            for on_host in on_machine.chunk_by(|&one, &other| host(one) == host(other)) {
                let (near, far) = ((on_host.len() - 1) as f64, (all - on_host.len()) as f64);
                for &rank in on_host {
                    add(&mut self.ports[rank], count - 1);
                    self.overheads[rank] += near * fabric.memory.overhead + far * fabric.network.overhead;
                }
            }
            for &(there, _) in &fabric.machines[here].links {
                if let Ok(index) = sizes.binary_search_by_key(&there, |&(machine, _)| machine) {
                    *self.links.entry((here, there)).or_default() += count * sizes[index].1;
                    latency = latency.max(fabric.between_machines(here, there).latency);
                }
            }
        }
        let rack = |rank| fabric.machines[machine(rank)].rack;
        for in_rack in ranks.chunk_by(|&one, &other| rack(one) == rack(other)) {
            add(&mut self.uplinks[rack(in_rack[0])], in_rack.len() * (all - in_rack.len()));
        }
        latency
    }

    /// Whether an uplink holds some messages back, while others pass between the machines of a rack at full speed.
    pub fn is_lopsided(&self) -> bool {
        let mut uplinks = self.uplinks.iter().zip(&self.fabric.uplinks);
        self.stays_in_rack && uplinks.any(|(&[out, _], per_byte)| out as f64 * per_byte > self.wire_alone)
    }

    pub fn load(&self) -> Load {
        let (fabric, busier) = (self.fabric, |&[out, back]: &[usize; 2]| out.max(back) as f64);
        let interfaces =
            self.interfaces.iter().zip(&fabric.machines).map(|(part, it)| busier(part) * it.per_byte);
        let uplinks =
            self.uplinks.iter().zip(&fabric.uplinks).map(|(part, per_byte)| busier(part) * per_byte);
        let links = self.links.iter().filter_map(|(&(from, to), &count)| {
            Some(count as f64 * fabric.machines[from].link_to(to)?.bandwidth?.per_byte())
        });
        let ports = self.ports.iter().map(busier).zip(self.overheads.iter().copied());
        let (copies, copy_overhead) =
            ports.fold((0.0, 0.0), |most, port| if port > most { port } else { most });
        Load {
            wire: interfaces.chain(uplinks).chain(links).fold(0.0, f64::max),
            wire_alone: self.wire_alone,
            copy: copies * fabric.memory.per_byte,
            copy_overhead,
            overhead: self.overheads.iter().copied().fold(0.0, f64::max),
        }
    }
}

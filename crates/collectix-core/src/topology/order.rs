//! The order of the hosts in a ring.
//!
//! The hosts of a machine, and the machines of a rack, follow each other, so that a ring loads each interface and each
//! uplink once. Otherwise hosts keep the order of their first ranks, unless that would lead the ring over a slow link.

use rustc_hash::FxHashMap;

use super::Location;
use crate::network::{Ends, Network};

/// How often the ring is searched for slow links. A search that mends one may bring in another, less slow one.
const PASSES: usize = 8;
/// A link is judged by the time of a message of this length, so that both latency and bandwidth count.
const TYPICAL_BYTES: f64 = 512.0 * 1024.0;

/// Takes the hosts in the order of their first ranks, and returns their indices in the order of the ring.
pub(super) fn of_hosts(hosts: &[Location], network: Option<&Network>) -> Vec<usize> {
    let (mut racks, mut machines) = (FxHashMap::default(), FxHashMap::default());
    let key = |(host, location): (usize, &Location)| {
        let rack = network.map_or(0, |network| network.rack_of(location.interface() as usize));
        (*racks.entry(rack).or_insert(host), *machines.entry(location.interface()).or_insert(host), host)
    };
    let mut keys: Vec<_> = hosts.iter().enumerate().map(key).collect();
    keys.sort_unstable();
    let mut ring: Vec<_> = keys.chunk_by(|one, other| one.1 == other.1).collect();
    if let Some(network) = network.filter(|network| !network.links().is_empty()) {
        avoid_slow_links(&mut ring, network, |machine| hosts[machine[0].2].interface() as usize);
    }
    ring.into_iter().flatten().map(|&(_, _, host)| host).collect()
}

/// Reverses stretches of the ring as long as that makes its hops quicker in sum, which is known as 2-opt.
fn avoid_slow_links<T>(ring: &mut [T], network: &Network, node: impl Fn(&T) -> usize) {
    let len = ring.len();
    for _ in 0..PASSES {
        let mut has_changed = false;
        for slow in 0..len {
            let ends = |hop: usize| (node(&ring[hop]), node(&ring[(hop + 1) % len]));
            let (a, b) = ends(slow);
            if network.find_link(Ends::Hosts(a.min(b), a.max(b))).is_none() {
                continue;
            }
            let time = |from, to| hop_time(network, from, to);
            let gain = |other| {
                let (c, d) = ends(other);
                (time(a, b) + time(c, d)) - (time(a, c) + time(b, d))
            };
            let others = (2..len.saturating_sub(1)).map(|distance| (slow + distance) % len);
            let best =
                others.map(|other| (gain(other), other)).max_by(|one, other| one.0.total_cmp(&other.0));
            if let Some((_, other)) = best.filter(|&(gain, _)| gain > 0.0) {
                ring[slow.min(other) + 1..=slow.max(other)].reverse();
                has_changed = true;
            }
        }
        if !has_changed {
            return;
        }
    }
}

/// What a hop costs beyond its two interfaces, which every order uses alike.
fn hop_time(network: &Network, from: usize, to: usize) -> f64 {
    let link = network.find_link(Ends::Hosts(from.min(to), from.max(to)));
    let link = link.map(|link| network.links()[link].1).unwrap_or_default();
    let (mut latency, mut per_byte) = (network.network.latency as f64, 0.0);
    let racks = [from, to].map(|host| network.rack_of(host));
    if racks[0] != racks[1] {
        latency += network.rack_latency() as f64;
        per_byte = network.uplink(racks[0]).per_byte().max(network.uplink(racks[1]).per_byte());
    }
    let usual = network.network.bandwidth.per_byte();
    per_byte += link.bandwidth.map_or(0.0, |rate| (rate.per_byte() - usual).max(0.0));
    link.latency.map_or(latency, |own| own as f64) + TYPICAL_BYTES * per_byte
}

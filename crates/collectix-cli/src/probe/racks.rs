//! Finds the racks: the sets of hosts that share an uplink to the rest.
//!
//! An uplink that is slower than an interface shows in the rates of single pairs. One that is faster shows only while
//! several flows cross it.

use collectix::Result;

use super::meter::{Flow, Meter};
use super::survey::{Matrix, SLOW};

/// The search for shared uplinks ends after so many slow flows have led to none.
const FALSE_LEADS: usize = 2;

/// The rack of each host, as far as single pairs show it. Hosts are in one rack if a chain of pairs at full speed joins them.
pub fn of_single_pairs(rates: &Matrix) -> Vec<usize> {
    let hosts = rates.hosts();
    let best = Vec::from_iter((0..hosts).map(|host| rates.best(host)));
    let mut racks = Vec::from_iter(0..hosts);
    let merge = |racks: &mut [usize], one: usize, other: usize| {
        let (from, into) = (racks[one], racks[other]);
        racks.iter_mut().filter(|rack| **rack == from).for_each(|rack| *rack = into);
    };
    for (one, other) in rates.pairs() {
        if racks[one] != racks[other] && rates.lower(one, other) >= SLOW * best[one].max(best[other]) {
            merge(&mut racks, one, other);
        }
    }
    // A host with a slow interface is as slow to every rack. It joins one, and must not join two to each other.
    let mut has_joined = vec![false; hosts];
    for (slow, rack) in racks.clone().into_iter().enumerate() {
        let is_faster =
            |&other: &usize| best[slow] < SLOW * best[other] && rates.lower(slow, other) >= SLOW * best[slow];
        if let Some(other) = (0..hosts).find(is_faster)
            && !std::mem::replace(&mut has_joined[rack], true)
        {
            merge(&mut racks, slow, other);
        }
    }
    renumbered(&racks)
}

/// Splits the racks further. `loaded` has each flow's rate while every host sent to the one at the same distance.
///
/// A flow that is slow only under that load crosses a full uplink. Its sender then sends to each other host in turn,
/// under a load that keeps the uplink full. The hosts that it reaches at full speed are on its own side.
pub async fn split(
    meter: &Meter<'_>,
    alone: &Matrix,
    loaded: &Matrix,
    mut racks: Vec<usize>,
) -> Result<Vec<usize>> {
    let (hosts, share) = (racks.len(), |flow: Flow| loaded[flow] / alone[flow]);
    let mut leads = Vec::from_iter(alone.flows().filter(|&flow| share(flow) < SLOW));
    leads.sort_by(|&one, &other| share(one).total_cmp(&share(other)));
    let mut false_leads = 0;
    for lead @ (sender, receiver) in leads {
        let members = Vec::from_iter((0..hosts).filter(|&host| racks[host] == racks[sender]));
        if racks[sender] != racks[receiver] || members.len() < 4 || false_leads == FALSE_LEADS {
            continue;
        }
        let mut beyond = Vec::new();
        for &host in members.iter().filter(|&&host| host != sender) {
            beyond.extend(is_slow_in_place_of(meter, alone, lead, host).await?.then_some(host));
        }
        // One host alone cannot fill an uplink that is as fast as its interface.
        let is_plausible = beyond.contains(&receiver) && (2..=members.len() - 2).contains(&beyond.len());
        let near = members.iter().copied().filter(|host| !beyond.contains(host));
        let crossing = Vec::from_iter(near.zip(beyond.iter().copied()));
        if is_plausible && share_a_bottleneck(meter, alone, &crossing).await? {
            beyond.into_iter().for_each(|host| racks[host] = hosts);
            racks = renumbered(&racks);
        } else {
            false_leads += 1;
        }
    }
    Ok(racks)
}

/// Whether some flows are slower together than alone, in each of two measurements. No host both sends and receives here.
/// Under the full load every host does, and its acknowledgements may wait behind its data, which slows a flow too.
async fn share_a_bottleneck(meter: &Meter<'_>, alone: &Matrix, flows: &[Flow]) -> Result<bool> {
    let sum: f64 = flows.iter().map(|&flow| alone[flow]).sum();
    for _ in 0..2 {
        if meter.total_rate(flows).await? >= SLOW * sum {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether the sender of `lead` is slow to `host`, by two measurements out of three. Whoever sent to `host` sends to the
/// lead's receiver instead, so as many flows leave the sender's rack as before.
async fn is_slow_in_place_of(
    meter: &Meter<'_>,
    alone: &Matrix,
    (sender, receiver): Flow,
    host: usize,
) -> Result<bool> {
    let hosts = alone.hosts();
    let others =
        shift(hosts, (receiver + hosts - sender) % hosts).into_iter().filter(|&(from, _)| from != sender);
    let others = others.map(|(from, to)| (from, if to == host { receiver } else { to }));
    let flows = Vec::from_iter([(sender, host)].into_iter().chain(others.filter(|(from, to)| from != to)));
    let is_slow = async || Ok(meter.rates(&flows).await?[0] < SLOW * alone[(sender, host)]);
    match (is_slow().await?, is_slow().await?) {
        (first, second) if first == second => Ok(first),
        _ => is_slow().await,
    }
}

/// What each rack can send to the others when all its hosts do. It is empty if there is one rack.
pub async fn uplinks(meter: &Meter<'_>, alone: &Matrix, racks: &[usize]) -> Result<Vec<f64>> {
    let (count, mut uplinks) = (racks.iter().max().map_or(0, |last| last + 1), Vec::new());
    for rack in (0..count).filter(|_| count > 1) {
        let (inside, mut outside): (Vec<_>, Vec<_>) = (0..racks.len()).partition(|&host| racks[host] == rack);
        // One host of each rack in turn, so that no other uplink is the limit.
        outside.sort_by_cached_key(|&host| racks[..host].iter().filter(|&&rack| rack == racks[host]).count());
        let flows = Vec::from_iter(inside.into_iter().zip(outside.into_iter().cycle()));
        // An uplink carries at least what one flow has got through it.
        uplinks.push(flows.iter().map(|&flow| alone[flow]).fold(meter.total_rate(&flows).await?, f64::max));
    }
    Ok(uplinks)
}

/// Every host sends to the one that is `distance` after it.
pub fn shift(hosts: usize, distance: usize) -> Vec<Flow> {
    (0..hosts).map(|host| (host, (host + distance) % hosts)).collect()
}

/// The same racks, numbered in the order of their first hosts.
fn renumbered(racks: &[usize]) -> Vec<usize> {
    let mut seen = Vec::new();
    let number = |rack| {
        seen.extend((!seen.contains(&rack)).then_some(rack));
        seen.iter().take_while(|&&earlier| earlier != rack).count()
    };
    racks.iter().copied().map(number).collect()
}

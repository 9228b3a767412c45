//! Which connections two ranks stripe their data over.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Endpoint;

/// The most connections between two interfaces.
pub(crate) const MAX_CONNECTIONS: u8 = 16;

/// What a rank's user has said about rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RailSettings {
    /// Each of the endpoint's addresses is that of an interface to use.
    pub uses_every_address: bool,
    /// How many connections to open between two interfaces. Zero counts as one.
    pub connections: u8,
}

/// The two ends of a rail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RailRoute {
    /// If this is absent, the routing table chooses.
    pub source: Option<IpAddr>,
    pub target: SocketAddr,
}

/// The rails to a peer that has been `reached` at this address. There are none if one connection is all that was asked for.
///
/// The ranks' interfaces are paired by position, and the shorter list starts again from its front.
pub(crate) fn rail_routes(
    (own, own_settings): (&Endpoint, RailSettings),
    (peer, peer_settings): (&Endpoint, RailSettings),
    reached: IpAddr,
) -> Vec<RailRoute> {
    let interfaces = |endpoint: &Endpoint, settings: RailSettings| {
        let is_listed = settings.uses_every_address && own.machine != peer.machine;
        Vec::from_iter(endpoint.addresses.iter().copied().take(if is_listed {
            Endpoint::MAX_ADDRESSES
        } else {
            0
        }))
    };
    let (sources, targets) = (interfaces(own, own_settings), interfaces(peer, peer_settings));
    let pairs = sources.len().max(targets.len()).max(1);
    let count = pairs
        * usize::from(own_settings.connections.max(peer_settings.connections).clamp(1, MAX_CONNECTIONS));
    let route = |index: usize| {
        let nth = |addresses: &[IpAddr]| addresses.iter().copied().cycle().nth(index % pairs);
        let target = nth(&targets).unwrap_or(reached);
        let source = nth(&sources).filter(|source| source.is_ipv4() == target.is_ipv4());
        RailRoute { source, target: (target, peer.port).into() }
    };
    if count == 1 { Vec::new() } else { (0..count).map(route).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is its number of listed interfaces and its connections. Interface `n` of host `h` is at 10.0.n.h.
    fn routes(ranks: [(u8, u8); 2], hosts: [u8; 2]) -> Vec<String> {
        let [own, peer] = [0, 1].map(|index| {
            let ((listed, connections), host) = (ranks[index], hosts[index]);
            let addresses = (0..listed.max(1)).map(|subnet| [10, 0, subnet, host].into()).collect();
            let endpoint = Endpoint { machine: host.into(), addresses, port: 9, is_on_loopback: true };
            (endpoint, RailSettings { uses_every_address: listed > 1, connections })
        });
        let text = |route: RailRoute| {
            format!("{}>{}", route.source.map(|it| it.to_string()).unwrap_or_default(), route.target.ip())
        };
        rail_routes((&own.0, own.1), (&peer.0, peer.1), [10, 9, 9, 9].into()).into_iter().map(text).collect()
    }

    #[test]
    fn one_connection_between_one_pair_of_interfaces_needs_no_rails() {
        assert_eq!(routes([(0, 0), (0, 1)], [1, 2]), [""; 0]);
    }

    #[test]
    fn the_greater_number_of_connections_goes_to_the_address_that_works() {
        assert_eq!(routes([(0, 0), (0, 3)], [1, 2]), [">10.9.9.9"; 3]);
    }

    #[test]
    fn interfaces_are_paired_by_position() {
        let [first, second] = ["10.0.0.1>10.0.0.2", "10.0.1.1>10.0.1.2"];
        assert_eq!(routes([(2, 2), (2, 0)], [1, 2]), [first, second, first, second]);
        assert_eq!(routes([(3, 0), (2, 0)], [1, 2]), [first, second, "10.0.2.1>10.0.0.2"]);
        assert_eq!(routes([(2, 0), (0, 0)], [1, 2]), ["10.0.0.1>10.9.9.9", "10.0.1.1>10.9.9.9"]);
    }

    #[test]
    fn ranks_of_one_machine_use_no_interface() {
        assert_eq!(routes([(2, 0), (2, 0)], [1, 1]), [""; 0]);
    }
}

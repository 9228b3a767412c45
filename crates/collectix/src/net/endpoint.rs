//! Where a process listens, and where it tells others to dial.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{EVERYWHERE, LOOPBACK, RailSettings, interfaces, listen_within};

/// The user's settings for listening.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Network {
    /// The addresses of the chosen interfaces.
    pub interfaces: Vec<IpAddr>,
    pub advertised: Option<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    /// As in [`RailSettings`].
    pub connections: u8,
}

/// From how far a listener must be reachable.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Machine,
    /// `proven` is an address of this machine that has carried traffic to another.
    Cluster {
        proven: Option<IpAddr>,
    },
}

/// Everything that a dialler needs to find a listener.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub machine: u64,
    /// The address that is likeliest to work comes first.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub is_on_loopback: bool,
}

impl Network {
    pub fn rails(&self) -> RailSettings {
        RailSettings { uses_every_address: self.interfaces.len() > 1, connections: self.connections }
    }

    pub fn listen(&self, reach: Reach) -> io::Result<(TcpListener, Endpoint)> {
        let (bound, addresses) = match (reach, &self.interfaces[..], self.advertised) {
            (Reach::Machine, ..) => (LOOPBACK, vec![LOOPBACK]),
            (_, &[interface], advertised) => (interface, vec![advertised.unwrap_or(interface)]),
            (_, [_, _, ..], _) => (EVERYWHERE, self.interfaces.clone()),
            (_, [], Some(advertised)) => (EVERYWHERE, vec![advertised]),
            (Reach::Cluster { proven }, [], None) => {
                let others = interfaces::outward()?.into_iter().filter(|&other| Some(other) != proven);
                (EVERYWHERE, proven.into_iter().chain(others).take(Endpoint::MAX_ADDRESSES).collect())
            }
        };
        let listener = listen_within(bound, self.ports.as_ref())?;
        let (port, is_on_loopback) = (listener.local_addr()?.port(), [LOOPBACK, EVERYWHERE].contains(&bound));
        Ok((listener, Endpoint { machine: interfaces::machine(), addresses, port, is_on_loopback }))
    }
}

impl Endpoint {
    /// With more addresses for each rank, the directory of the largest job would not fit in a control message.
    pub const MAX_ADDRESSES: usize = 4;

    /// The addresses at which a process on this machine that is not in the job may reach the rank.
    pub fn routes_from_outside(&self) -> Vec<SocketAddr> {
        self.routes(interfaces::machine(), &[])
    }

    /// The addresses to try, in order, for a dialler on `machine` that has the addresses `own`.
    pub fn routes(&self, machine: u64, own: &[IpAddr]) -> Vec<SocketAddr> {
        let is_near = self.is_on_loopback && machine == self.machine;
        let mut addresses = if is_near { vec![LOOPBACK] } else { self.addresses.clone() };
        // An address that both machines have, like that of a container bridge, leads back to the dialler.
        addresses.sort_by_key(|address| own.contains(address));
        addresses
            .into_iter()
            .take(Endpoint::MAX_ADDRESSES)
            .map(|address| (address, self.port).into())
            .collect()
    }
}

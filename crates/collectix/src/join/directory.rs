//! Where every rank can be reached. It is all that a rank keeps of peers that it does not talk to.

use std::net::{IpAddr, SocketAddr};

use collectix_core::signature::stable_hash;
use collectix_core::topology::Topology;
use serde::{Deserialize, Serialize};

use crate::link::handshake::Route;

/// What a rank publishes of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub address: SocketAddr,
    /// A dialler must show this.
    pub key: u64,
    /// Absent if the rank shares no memory.
    pub memory_domain: Option<u64>,
    pub core_domain: Option<u64>,
}

/// The cards of all ranks, in order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Directory(pub(super) Vec<Card>);

impl Directory {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Tells this job's flight records from those of others.
    pub fn job(&self) -> u64 {
        stable_hash(self.0.iter().map(|card| card.key))
    }

    pub fn topology(&self) -> Topology {
        Topology::new(self.0.iter().enumerate().map(|(rank, card)| card.memory_domain.ok_or(rank)))
    }

    /// How many ranks, this one included, run on its cores.
    pub fn rivals(&self, rank: usize) -> usize {
        let own = self.0[rank];
        let is_rival = |card: &&Card| match own.core_domain {
            Some(_) => card.core_domain == own.core_domain,
            None => card.address.ip() == own.address.ip(),
        };
        self.0.iter().filter(is_rival).count()
    }

    /// `master` is the address at which `from` reached rank 0.
    pub fn route(&self, from: usize, to: usize, master: IpAddr, must_share: bool) -> Route {
        let Card { mut address, key, memory_domain, .. } = self.0[to];
        // A rank that reached the master by loopback is on its host, whose name may resolve so only there.
        if address.ip().is_loopback() && !master.is_loopback() {
            address.set_ip(master);
        }
        let is_neighbour = memory_domain.is_some() && memory_domain == self.0[from].memory_domain;
        let neighbours =
            is_neighbour.then(|| self.0.iter().filter(|card| card.memory_domain == memory_domain).count());
        Route { from, address, key, neighbours, must_share }
    }
}

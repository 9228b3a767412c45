//! Where every rank can be reached. It is all that a rank keeps of peers that it does not talk to.

use collectix_core::signature::stable_hash;
use collectix_core::topology::Topology;
use serde::{Deserialize, Serialize};

use crate::net::Endpoint;
use crate::transport::handshake::Route;

/// What a rank publishes of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub endpoint: Endpoint,
    /// Tells this process from any other that is found at its address.
    pub key: u64,
    /// Absent if the rank shares no memory.
    pub memory_domain: Option<u64>,
    pub core_domain: Option<u64>,
    pub cores: usize,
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

    /// All ranks must see the same, so rank 0's cores stand for everyone's.
    pub fn topology(&self) -> Topology {
        Topology::new(self.0.iter().enumerate().map(|(rank, card)| card.memory_domain.ok_or(rank)))
            .crowded(self.is_crowded(0))
    }

    /// Whether more ranks run on this one's cores than there are of those.
    pub fn is_crowded(&self, rank: usize) -> bool {
        let Some(own) = self.0.get(rank) else { return false };
        let is_rival = |card: &&Card| match own.core_domain {
            Some(_) => card.core_domain == own.core_domain,
            None => card.endpoint.machine == own.endpoint.machine,
        };
        self.0.iter().filter(is_rival).count() > own.cores
    }

    pub fn route(&self, from: usize, to: usize, must_share: bool) -> Route {
        let (own, Card { endpoint, key, memory_domain, .. }) = (&self.0[from], &self.0[to]);
        let addresses = endpoint.routes(own.endpoint.machine, &own.endpoint.addresses);
        let is_neighbour = memory_domain.is_some() && *memory_domain == own.memory_domain;
        let neighbours =
            is_neighbour.then(|| self.0.iter().filter(|card| card.memory_domain == *memory_domain).count());
        Route { from, addresses, key: *key, neighbours, must_share }
    }
}

//! Where every rank can be reached. This is all that a rank keeps about the peers that it does not talk to.

use std::net::SocketAddr;
use std::sync::Arc;

use collectix_core::signature::stable_hash;
use collectix_core::topology::Topology;
use serde::{Deserialize, Serialize};

use crate::net::Endpoint;

/// What a rank publishes about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub endpoint: Endpoint,
    /// Tells this process from any other that is found at its address.
    pub key: u64,
    /// Absent if the rank shares no memory.
    pub memory_domain: Option<u64>,
    pub core_domain: Option<u64>,
    pub cores: usize,
}

/// Every rank's [`PeerInfo`], in order of rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Directory(pub(crate) Vec<PeerInfo>);

impl Directory {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Tells this job's flight records from those of others.
    pub fn job(&self) -> u64 {
        stable_hash(self.0.iter().map(|peer| peer.key))
    }

    /// Every rank must see the same topology, so it counts as oversubscribed exactly if rank 0 is.
    pub fn topology(&self) -> Topology {
        Topology::new(self.0.iter().enumerate().map(|(rank, peer)| peer.memory_domain.ok_or(rank)))
            .oversubscribed(self.is_oversubscribed(0))
    }

    /// Whether the ranks that compete for this rank's cores outnumber those cores.
    pub fn is_oversubscribed(&self, rank: usize) -> bool {
        let Some(own) = self.0.get(rank) else { return false };
        let shares_cores = |peer: &&PeerInfo| match own.core_domain {
            Some(_) => peer.core_domain == own.core_domain,
            None => peer.endpoint.machine == own.endpoint.machine,
        };
        self.0.iter().filter(shares_cores).count() > own.cores
    }

    /// How many ranks can map this rank's memory, counting itself.
    pub fn ranks_sharing_memory_with(&self, rank: usize) -> usize {
        self.0.iter().filter(|peer| peer.memory_domain == self.0[rank].memory_domain).count()
    }
}

/// Who dials whom.
pub(crate) struct Route {
    pub directory: Arc<Directory>,
    pub from: usize,
    pub to: usize,
    /// The only type of link that may be offered, if the user has chosen one.
    pub required_link: Option<&'static str>,
}

impl Route {
    pub fn own(&self) -> &PeerInfo {
        &self.directory.0[self.from]
    }

    pub fn peer(&self) -> &PeerInfo {
        &self.directory.0[self.to]
    }

    pub fn allows(&self, link: &str) -> bool {
        self.required_link.is_none_or(|required| required == link)
    }

    /// The peer's addresses, in the order in which to try them.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let own = &self.own().endpoint;
        self.peer().endpoint.routes(own.machine, &own.addresses)
    }
}

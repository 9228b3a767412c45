//! Who belongs to a group.
//!
//! A *rank* is a position within a group. A *peer* is a rank of the world, which is how links,
//! control messages and errors name a process.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::frame::GroupId;
use crate::topology::Topology;

/// A group as one of its members sees it.
#[derive(Debug)]
pub struct Roster {
    /// The same on all members.
    pub id: GroupId,
    /// For error messages.
    pub name: Arc<str>,
    /// This member's rank.
    pub rank: usize,
    /// Which members share a host.
    pub topology: Arc<Topology>,
    /// Absent for a group of all ranks, so that no rank stores a list as long as the world.
    subset: Option<Subset>,
}

#[derive(Clone, Debug)]
struct Subset {
    peers: Vec<usize>,
    ranks: FxHashMap<usize, usize>,
}

impl Roster {
    /// The group of all ranks.
    pub fn world(rank: usize, topology: Arc<Topology>) -> Self {
        Self::all(GroupId::WORLD, "world".into(), rank, topology)
    }

    /// Another group of all ranks.
    pub fn all(id: GroupId, name: Arc<str>, rank: usize, topology: Arc<Topology>) -> Self {
        Self { id, name, rank, topology, subset: None }
    }

    /// The group of the given distinct ranks of this one, in that order, if this member is among them.
    pub fn subgroup(&self, id: GroupId, name: Arc<str>, ranks: &[usize]) -> Option<Self> {
        let rank = ranks.iter().position(|&rank| rank == self.rank)?;
        let hosts = ranks.iter().map(|&rank| self.topology.host_of(rank));
        let topology = Arc::new(Topology::new(hosts).oversubscribed(self.topology.is_oversubscribed()));
        let peers: Vec<usize> = ranks.iter().map(|&rank| self.peer(rank)).collect();
        let ranks = peers.iter().enumerate().map(|(rank, &peer)| (peer, rank)).collect();
        Some(Self { id, name, rank, topology, subset: Some(Subset { peers, ranks }) })
    }

    /// Another group of the same members.
    pub fn duplicate(&self, id: GroupId, name: Arc<str>) -> Self {
        Self { id, name, rank: self.rank, topology: Arc::clone(&self.topology), subset: self.subset.clone() }
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology.ranks()
    }

    /// The world rank of a member.
    #[inline]
    pub fn peer(&self, rank: usize) -> usize {
        self.subset.as_ref().map_or(rank, |subset| subset.peers[rank])
    }

    /// The members' world ranks, unless the group is of all ranks in their order.
    pub fn listed_peers(&self) -> Option<&[usize]> {
        self.subset.as_ref().map(|subset| &subset.peers[..])
    }

    /// The rank of a peer, if it is a member.
    pub fn rank_of(&self, peer: usize) -> Option<usize> {
        match &self.subset {
            Some(subset) => subset.ranks.get(&peer).copied(),
            None => (peer < self.size()).then_some(peer),
        }
    }
}

//! The root's list of the ranks that have arrived, and the reasons why they may not form a group. No I/O.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use collectix_core::fault::name_ranks;
use collectix_core::network::Network;
use serde::{Deserialize, Serialize};

use super::messages::Placement;
use crate::error::{Error, ErrorKind};
use crate::transport::directory::{Directory, PeerInfo};

/// What a process says about itself before it opens any port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Claim {
    pub size: usize,
    /// The launcher's name for the job.
    pub job: Option<String>,
    /// The process and its host, for people to read.
    pub who: String,
    pub machine: u64,
    /// Where it reached the store, if that was over TCP.
    pub store: Option<IpAddr>,
    pub memory_domain: Option<u64>,
    pub must_share: bool,
    pub uses_tls: bool,
    pub expects_newcomers: bool,
    /// The digest of its topology file.
    pub topology: Option<u64>,
}

/// Why the ranks cannot form a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct JoinError {
    why: String,
    ranks: Vec<usize>,
}

impl JoinError {
    pub fn new(why: impl Display, ranks: &[usize]) -> Self {
        Self { why: why.to_string(), ranks: ranks.to_vec() }
    }
}

impl From<JoinError> for Error {
    fn from(JoinError { why, ranks }: JoinError) -> Self {
        Self::new(ErrorKind::Join, format!("cannot join: {why}")).blaming(ranks)
    }
}

pub(super) struct Registry {
    own: Claim,
    /// The root's topology file.
    network: Option<Arc<Network>>,
    claims: RankTable<Claim>,
    infos: RankTable<PeerInfo>,
    /// The ranks that were claimed with another token.
    wrong_token: BTreeSet<usize>,
}

impl Registry {
    /// Every claim is compared with the root's own, which must still be admitted like the others.
    pub fn new(own: Claim, network: Option<Arc<Network>>) -> Self {
        Self {
            claims: RankTable::new(own.size),
            infos: RankTable::new(own.size),
            wrong_token: BTreeSet::new(),
            own,
            network,
        }
    }

    /// Refuses a process of another job. One whose job has no name may belong to any.
    pub fn check_job(&self, claim: &Claim) -> Result<(), JoinError> {
        match (&claim.job, &self.own.job) {
            (Some(other), Some(own)) if other != own => {
                let why = format!(
                    "this process belongs to {other}, and the rank 0 at its store to {own}: \
                     jobs that start together on one store each need a ?prefix=NAME in its URL"
                );
                Err(JoinError::new(why, &[]))
            }
            _ => Ok(()),
        }
    }

    /// Returns the placement once every rank is claimed.
    pub fn admit(&mut self, rank: usize, claim: Claim) -> Result<Option<Placement>, JoinError> {
        let (own, refuse) = (&self.own, |why| Err(JoinError::new(why, &[rank])));
        if claim.size != own.size || rank >= own.size {
            let (claimed, size) = (claim.size, own.size);
            return refuse(format!(
                "the ranks disagree on the size: rank {rank} has WORLD_SIZE={claimed} and rank 0 has {size}"
            ));
        } else if let Some(first) = &self.claims.taken[rank] {
            return refuse(format!("two processes claim rank {rank}: {} and {}", first.who, claim.who));
        } else if claim.uses_tls != own.uses_tls {
            let (with, without) = if own.uses_tls { (0, rank) } else { (rank, 0) };
            return refuse(format!("rank {with} has COLLECTIX_TLS set, and rank {without} has not"));
        } else if claim.topology.is_some() != own.topology.is_some() {
            let (with, without) = if own.topology.is_some() { (0, rank) } else { (rank, 0) };
            return refuse(format!("rank {with} has COLLECTIX_TOPOLOGY set, and rank {without} has not"));
        } else if claim.topology != own.topology {
            return refuse(format!("rank 0 and rank {rank} have different files in COLLECTIX_TOPOLOGY"));
        }
        let Some(claims) = self.claims.fill(rank, claim) else { return Ok(None) };
        if let Some(network) = &self.network {
            let machines = BTreeSet::from_iter(claims.iter().map(|claim| claim.machine));
            let misfit =
                |why| JoinError::new(format!("COLLECTIX_TOPOLOGY does not fit this job: {why}"), &[]);
            network.check_ends(claims.len(), machines.len()).map_err(misfit)?;
        }
        placement(&claims).map(Some)
    }

    /// Returns the directory once every rank has given its addresses.
    pub fn add_info(&mut self, rank: usize, info: PeerInfo) -> Option<Directory> {
        self.infos.fill(rank, info).map(|infos| Directory::new(infos.into_iter().cloned().collect()))
    }

    pub fn note_wrong_token(&mut self, rank: usize) {
        if rank < self.own.size {
            self.wrong_token.insert(rank);
        }
    }

    pub fn absent(&self) -> Vec<usize> {
        self.claims.empty()
    }

    pub fn timeout_error(&self, timeout: Duration) -> JoinError {
        let (ranks, problem) = match self.claims.empty() {
            ranks if ranks.is_empty() => (self.infos.empty(), "arrived, but did not go on"),
            ranks => (ranks, "did not arrive"),
        };
        let mut why = format!("{} of {} {problem} within {timeout:?}", name_ranks(&ranks), self.own.size);
        let wrong_token =
            Vec::from_iter(ranks.iter().copied().filter(|rank| self.wrong_token.contains(rank)));
        if !wrong_token.is_empty() {
            why += &format!("; {} came with another COLLECTIX_TOKEN", name_ranks(&wrong_token));
        }
        JoinError { why, ranks }
    }
}

fn placement(claims: &[&Claim]) -> Result<Placement, JoinError> {
    if let Some(rank) = claims.iter().position(|claim| claim.must_share) {
        let domain = claims[rank].memory_domain;
        let is_apart =
            |&other: &usize| other != rank && (domain.is_none() || claims[other].memory_domain != domain);
        if let Some(apart) = (0..claims.len()).find(is_apart) {
            let why =
                format!("rank {rank} has its transport set to shm, but shares no memory with rank {apart}");
            return Err(JoinError::new(why, &[rank]));
        }
    }
    let is_one_machine = claims.iter().all(|claim| claim.machine == claims[0].machine)
        || claims.iter().all(|claim| claim.store.is_some_and(|store| store.is_loopback()));
    let store = claims.iter().find_map(|claim| claim.store.filter(|store| !store.is_loopback()));
    let is_one_machine = is_one_machine && !claims.iter().any(|claim| claim.expects_newcomers);
    Ok(if is_one_machine { Placement::OneMachine } else { Placement::Spread { store } })
}

/// One slot for each rank.
struct RankTable<T> {
    taken: Vec<Option<T>>,
    free: usize,
}

impl<T: Clone> RankTable<T> {
    fn new(size: usize) -> Self {
        Self { taken: vec![None; size], free: size }
    }

    /// Returns all the values if this filled the last free slot.
    fn fill(&mut self, rank: usize, value: T) -> Option<Vec<&T>> {
        *self.taken.get_mut(rank).filter(|slot| slot.is_none())? = Some(value);
        self.free -= 1;
        (self.free == 0).then(|| self.taken.iter().flatten().collect())
    }

    fn empty(&self) -> Vec<usize> {
        (0..self.taken.len()).filter(|&rank| self.taken[rank].is_none()).collect()
    }
}

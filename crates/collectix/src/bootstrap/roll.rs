//! Rank 0's list of who has come, and the reasons why they cannot form a group. No I/O.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use collectix_core::fault::name_ranks;
use serde::{Deserialize, Serialize};

use super::post::Layout;
use crate::error::{Error, ErrorKind};
use crate::transport::directory::{Directory, PeerInfo};

/// What a process says of itself before it opens any port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Claim {
    pub size: usize,
    /// The process and its host, for people to read.
    pub who: String,
    pub machine: u64,
    /// Where it reached the store, if that was over TCP.
    pub store: Option<IpAddr>,
    pub memory_domain: Option<u64>,
    pub must_share: bool,
    pub uses_tls: bool,
}

/// Why the ranks cannot form a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Refusal {
    why: String,
    ranks: Vec<usize>,
}

impl Refusal {
    pub fn new(why: impl Display, ranks: &[usize]) -> Self {
        Self { why: why.to_string(), ranks: ranks.to_vec() }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { why, ranks }: Refusal) -> Self {
        Self::new(ErrorKind::Join, format!("cannot join: {why}")).blaming(ranks)
    }
}

pub(super) struct Roll {
    own: Claim,
    claims: Seats<Claim>,
    cards: Seats<PeerInfo>,
    /// The ranks that were claimed with another token.
    strangers: BTreeSet<usize>,
}

impl Roll {
    /// Rank 0's own claim is the measure of the others. It must be admitted like them.
    pub fn new(own: Claim) -> Self {
        Self { claims: Seats::new(own.size), cards: Seats::new(own.size), strangers: BTreeSet::new(), own }
    }

    /// The last claim gives the layout.
    pub fn admit(&mut self, rank: usize, claim: Claim) -> Result<Option<Layout>, Refusal> {
        let (own, refuse) = (&self.own, |why| Err(Refusal::new(why, &[rank])));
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
        }
        self.claims.fill(rank, claim).map(|claims| layout(&claims)).transpose()
    }

    /// The last card gives the directory.
    pub fn file(&mut self, rank: usize, card: PeerInfo) -> Option<Directory> {
        self.cards.fill(rank, card).map(|cards| Directory(cards.into_iter().cloned().collect()))
    }

    pub fn note_stranger(&mut self, rank: usize) {
        if rank < self.own.size {
            self.strangers.insert(rank);
        }
    }

    pub fn absentees(&self, timeout: Duration) -> Refusal {
        let (ranks, lapse) = match self.claims.empty() {
            ranks if ranks.is_empty() => (self.cards.empty(), "arrived, but did not go on"),
            ranks => (ranks, "did not arrive"),
        };
        let mut why = format!("{} of {} {lapse} within {timeout:?}", name_ranks(&ranks), self.own.size);
        let strangers = Vec::from_iter(ranks.iter().copied().filter(|rank| self.strangers.contains(rank)));
        if !strangers.is_empty() {
            why += &format!("; {} came with another COLLECTIX_TOKEN", name_ranks(&strangers));
        }
        Refusal { why, ranks }
    }
}

fn layout(claims: &[&Claim]) -> Result<Layout, Refusal> {
    if let Some(rank) = claims.iter().position(|claim| claim.must_share) {
        let domain = claims[rank].memory_domain;
        let is_apart =
            |&other: &usize| other != rank && (domain.is_none() || claims[other].memory_domain != domain);
        if let Some(apart) = (0..claims.len()).find(is_apart) {
            let why =
                format!("rank {rank} has its transport set to shm, but shares no memory with rank {apart}");
            return Err(Refusal::new(why, &[rank]));
        }
    }
    let is_one_machine = claims.iter().all(|claim| claim.machine == claims[0].machine)
        || claims.iter().all(|claim| claim.store.is_some_and(|store| store.is_loopback()));
    let store = claims.iter().find_map(|claim| claim.store.filter(|store| !store.is_loopback()));
    Ok(if is_one_machine { Layout::OneMachine } else { Layout::Spread { store } })
}

/// A place for each rank.
struct Seats<T> {
    taken: Vec<Option<T>>,
    free: usize,
}

impl<T: Clone> Seats<T> {
    fn new(size: usize) -> Self {
        Self { taken: vec![None; size], free: size }
    }

    /// Returns them all if this took the last free one.
    fn fill(&mut self, rank: usize, value: T) -> Option<Vec<&T>> {
        *self.taken.get_mut(rank).filter(|seat| seat.is_none())? = Some(value);
        self.free -= 1;
        (self.free == 0).then(|| self.taken.iter().flatten().collect())
    }

    fn empty(&self) -> Vec<usize> {
        (0..self.taken.len()).filter(|&rank| self.taken[rank].is_none()).collect()
    }
}

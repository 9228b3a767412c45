//! The processes that restarts add, and how they apply to the job and are admitted.
//!
//! The engines' agreements are real, and the applications are modelled. A newcomer knows where every running process is,
//! and keeps applying to a few that the seed picks.
//!
//! Three numbers name a process here. Its *node* is its index in the world. Its *rank* is the one that it was started as,
//! which faults and the network go by. Its *world rank* is what the job has given it. For the first processes all three
//! are the same.

use std::sync::Arc;

use collectix::driver::TransportEvent;
use collectix_core::connection::Rejection;
use collectix_core::growth::Applicant;
use collectix_core::roster::{Roster, TransitionalGroup};
use rustc_hash::FxHashMap;

use super::events::Event;
use super::nodes::Node;
use super::{Step, World};
use crate::time::Time;

/// To how many processes a newcomer applies at a time.
const SPONSORS: usize = 2;
/// How often it applies again, in nanoseconds.
const RENEWAL: Time = 500_000_000;

#[derive(Default)]
pub(super) struct Newcomers {
    by_node: FxHashMap<usize, Newcomer>,
    /// The latest node of each rank that has been restarted.
    latest: FxHashMap<usize, usize>,
    /// Only for the nodes that have heard of a newcomer.
    sponsors: FxHashMap<usize, Sponsor>,
}

struct Newcomer {
    /// Present once it has been admitted.
    world_rank: Option<usize>,
    gives_up_at: Time,
    applied_to: Vec<usize>,
}

#[derive(Default)]
struct Sponsor {
    /// The world rank and the node of each newcomer that this node has heard of.
    directory: Vec<(usize, usize)>,
    /// Present while this node is in a transitional group.
    transition: Option<TransitionalGroup>,
    waiting: Vec<usize>,
}

impl Newcomers {
    pub fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    fn directory(&self, node: usize) -> &[(usize, usize)] {
        self.sponsors.get(&node).map_or(&[], |sponsor| &sponsor.directory)
    }
}

/// # Names
impl World {
    #[inline]
    pub fn rank_of(&self, node: usize) -> usize {
        if node < self.size { node } else { self.nodes[node].rank as usize }
    }

    #[inline]
    pub(super) fn ranks_of(&self, (from, to): (usize, usize)) -> (usize, usize) {
        (self.rank_of(from), self.rank_of(to))
    }

    pub(super) fn latest_node(&self, rank: usize) -> usize {
        self.newcomers.latest.get(&rank).copied().unwrap_or(rank)
    }

    /// The node that `node` knows by this world rank.
    pub(super) fn node_known_to(&self, node: usize, world_rank: usize) -> Option<usize> {
        let newcomer = || self.newcomers.directory(node).iter().find(|&&(known, _)| known == world_rank);
        if world_rank < self.size { Some(world_rank) } else { newcomer().map(|&(_, node)| node) }
    }

    /// The world rank by which `node` knows `peer`.
    pub(super) fn world_rank_known_to(&self, node: usize, peer: usize) -> Option<usize> {
        let newcomer = || self.newcomers.directory(node).iter().find(|&&(_, known)| known == peer);
        if peer < self.size { Some(peer) } else { newcomer().map(|&(world_rank, _)| world_rank) }
    }

    /// Why an acceptor does not believe a dialler's world rank, if it does not.
    pub(super) fn doubt(&self, dialler: usize, acceptor: usize) -> Option<Rejection> {
        match self.node_known_to(acceptor, self.newcomers.by_node.get(&dialler)?.world_rank?) {
            Some(node) => (node != dialler).then_some(Rejection::Closed),
            None => Some(Rejection::Unknown),
        }
    }

    /// Whether a node is a newcomer that has yet to start its rank. Its port is open, but it accepts nothing.
    pub fn is_applying(&self, node: usize) -> bool {
        let newcomer = self.newcomers.by_node.get(&node);
        newcomer.is_some_and(|newcomer| newcomer.world_rank.is_none()) && !self.nodes[node].is_offline
    }
}

/// # Applications
impl World {
    /// Starts a new process for a rank, unless the rank's latest one has not crashed.
    pub(super) fn restart(&mut self, rank: usize) {
        if self.nodes[self.latest_node(rank)].has_crashed {
            self.add_newcomer(rank, self.now().saturating_add(self.join_time));
        }
    }

    /// Has a newcomer whose admission came to nothing apply again, as another process.
    pub fn apply_again(&mut self, node: usize) {
        let (rank, gives_up_at) = (self.rank_of(node), self.newcomers.by_node[&node].gives_up_at);
        self.crash(node);
        self.add_newcomer(rank, gives_up_at);
    }

    fn add_newcomer(&mut self, rank: usize, gives_up_at: Time) {
        let node = self.nodes.len();
        self.nodes.push(Node::new(node, rank));
        self.unfinished += 1;
        self.newcomers.latest.insert(rank, node);
        self.newcomers
            .by_node
            .insert(node, Newcomer { world_rank: None, gives_up_at, applied_to: Vec::new() });
        self.update_speed(rank);
        self.events.schedule_in(0, Event::Apply(node as u32));
    }

    pub(super) fn apply(&mut self, node: usize) {
        if !self.is_applying(node) {
            return;
        }
        let is_running = |&other: &usize| !self.nodes[other].is_offline && !self.is_applying(other);
        let mut sponsors = Vec::from_iter((0..self.nodes.len()).filter(is_running));
        if sponsors.is_empty() || self.now() >= self.newcomers.by_node[&node].gives_up_at {
            return self.crash(node);
        }
        self.events.shuffle(&mut sponsors);
        for sponsor in sponsors.into_iter().take(SPONSORS) {
            self.newcomers.by_node.entry(node).and_modify(|newcomer| newcomer.applied_to.push(sponsor));
            self.send_application(node, sponsor);
        }
        self.events.schedule_in(RENEWAL, Event::Apply(node as u32));
    }

    /// Tells the sponsors of a newcomer that has stopped applying, as the end of its connections would.
    pub(super) fn withdraw(&mut self, node: usize) {
        let Some(newcomer) = self.newcomers.by_node.get_mut(&node) else { return };
        for sponsor in std::mem::take(&mut newcomer.applied_to) {
            self.send_application(node, sponsor);
        }
        self.retry_deferred_events();
    }

    fn send_application(&mut self, from: usize, to: usize) {
        let delay = self.half_handshake(from, to);
        self.events.schedule_in(delay, Event::Application { from: from as u32, to: to as u32 });
    }

    pub(super) fn receive_application(&mut self, applicant: usize, node: usize) -> Option<Step> {
        if self.nodes[node].is_offline {
            return None;
        }
        let (is_applying, is_known) =
            (self.is_applying(applicant), self.world_rank_known_to(node, applicant).is_some());
        if is_applying && is_known {
            self.send_verdict(node, applicant);
        }
        let waiting = &mut self.newcomers.sponsors.entry(node).or_default().waiting;
        if !is_applying || is_known {
            waiting.retain(|&other| other != applicant);
        } else if !waiting.contains(&applicant) {
            waiting.push(applicant);
        }
        let describe = |node: usize| {
            let host = self.fabric.network.location_of(self.rank_of(node));
            Applicant { key: node as u64, host, contact: Vec::new() }
        };
        let applicants = self.newcomers.sponsors[&node].waiting.iter().copied().map(describe).collect();
        Some(Step::Deliver(node, TransportEvent::Applicants(applicants)))
    }

    /// Takes a node's news of the job's members.
    pub(super) fn note_members(&mut self, node: usize, roster: &Arc<Roster>, admitted: &[Applicant]) {
        if self.newcomers.is_empty() {
            return;
        }
        let sponsor = self.newcomers.sponsors.entry(node).or_default();
        let newcomers = admitted.iter().map(|applicant| applicant.key as usize);
        sponsor.directory.extend((roster.world_size - admitted.len()..).zip(newcomers.clone()));
        sponsor.transition = roster.as_transitional();
        for newcomer in Vec::from_iter(newcomers.filter(|newcomer| sponsor.waiting.contains(newcomer))) {
            self.send_verdict(node, newcomer);
            self.events.schedule_in(0, Event::Application { from: newcomer as u32, to: node as u32 });
        }
    }

    fn send_verdict(&mut self, from: usize, to: usize) {
        let delay = self.half_handshake(from, to);
        self.events.schedule_in(delay, Event::Verdict { from: from as u32, to: to as u32 });
    }

    /// A verdict arrives even if its sender has crashed since, which is how an admission can outlive all who made it.
    pub(super) fn receive_verdict(&mut self, sponsor: usize, node: usize) -> Option<Step> {
        let world_rank = self.world_rank_known_to(sponsor, node).filter(|_| self.is_applying(node))?;
        let Sponsor { directory, transition, .. } = &self.newcomers.sponsors[&sponsor];
        let network = Some(Arc::clone(&self.fabric.network.model));
        let Some(roster) = transition.as_ref().and_then(|group| group.roster_of(world_rank, network)) else {
            self.apply_again(node);
            return None;
        };
        let own = Sponsor { directory: directory.clone(), ..Sponsor::default() };
        self.newcomers.sponsors.insert(node, own);
        self.newcomers.by_node.entry(node).and_modify(|newcomer| newcomer.world_rank = Some(world_rank));
        self.withdraw(node);
        self.events.schedule_in(0, Event::Poll(node as u32));
        Some(Step::Join(node, Box::new(roster)))
    }
}

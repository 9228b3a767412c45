//! The two roles of Paxos.
//!
//! A quorum is a majority, or exactly half of the members including rank 0, or every member that is not dead. Any
//! two quorums share a member, unless all who knew the earlier outcome have died. The third kind lets the last
//! surviving rank go on. A minority that is merely cut off never has a quorum.
//!
//! In a [transitional group](crate::growth) only the earlier members count towards a majority, and a quorum of the third
//! kind must have one of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::control::{Ballot, Decision, PaxosRequest, PaxosResponse};
use crate::roster::Roster;

/// The members of a group, of which the first `voters` count towards a majority.
#[derive(Clone, Copy)]
pub struct Electorate {
    pub size: usize,
    pub voters: usize,
}

impl Electorate {
    pub fn of(roster: &Roster) -> Self {
        let size = roster.size();
        Self { size, voters: roster.transition.map_or(size, |transition| transition.voters) }
    }

    pub fn is_quorum(self, members: &BTreeSet<usize>, dead: &[usize]) -> bool {
        let voters = members.len() - members.range(self.voters..).count();
        let tie_break = usize::from(members.contains(&0));
        let is_present_or_dead = |rank| members.contains(&rank) || dead.binary_search(&rank).is_ok();
        2 * voters + tie_break > self.voters || voters > 0 && (0..self.size).all(is_present_or_dead)
    }
}

#[derive(Default)]
pub(super) struct Acceptor(PaxosResponse);

impl Acceptor {
    pub fn answer(&mut self, PaxosRequest { ballot, value, .. }: PaxosRequest) -> PaxosResponse {
        if ballot >= self.0.promised {
            self.0.promised = ballot;
            self.0.accepted = value.map(|value| (ballot, value)).or(self.0.accepted.take());
        }
        self.0.clone()
    }
}

pub(super) struct Proposer {
    me: usize,
    electorate: Electorate,
    next_round: u64,
    phase: Option<BallotPhase>,
}

/// One phase of one ballot.
struct BallotPhase {
    request: PaxosRequest,
    since: Duration,
    granted: BTreeSet<usize>,
    /// The latest value that a promiser had accepted.
    latest: Option<(Ballot, Arc<Decision>)>,
    is_outbid: bool,
}

impl Proposer {
    pub fn new(me: usize, electorate: Electorate) -> Self {
        Self { me, electorate, next_round: 0, phase: None }
    }

    pub fn has_begun(&self) -> bool {
        self.phase.is_some()
    }

    pub fn handle_response(&mut self, from: usize, PaxosResponse { promised, accepted }: PaxosResponse) {
        self.next_round = self.next_round.max(promised.round.saturating_add(1));
        let Some(phase) = &mut self.phase else { return };
        let ballot = phase.request.ballot;
        phase.is_outbid |= promised > ballot;
        if phase.request.value.is_some() {
            phase.granted.extend(accepted.filter(|&(at, _)| at == ballot).map(|_| from));
        } else if promised == ballot {
            phase.granted.insert(from);
            phase.latest = phase.latest.take().into_iter().chain(accepted).max_by_key(|&(at, _)| at);
        }
    }

    /// What to ask of every acceptor now, if anything. `own` is proposed if nothing else may have been chosen.
    pub fn next_request(
        &mut self,
        own: &Arc<Decision>,
        dead: &[usize],
        now: Duration,
        pause: Duration,
    ) -> Option<PaxosRequest> {
        let request = match &self.phase {
            Some(phase) if self.has_quorum(phase) => {
                let value = phase.latest.as_ref().map_or(own, |(_, value)| value);
                phase
                    .request
                    .value
                    .is_none()
                    .then(|| PaxosRequest { value: Some(Arc::clone(value)), ..phase.request.clone() })?
            }
            // A higher rank waits longer, so that two who both think they lead do not outbid each other for ever.
            Some(phase) if phase.is_outbid && now - phase.since < pause * (1 + self.me.min(3) as u32) => {
                return None;
            }
            Some(phase) if !phase.is_outbid && *phase.request.dead == *dead => return None,
            _ => {
                let ballot = Ballot { round: self.next_round, proposer: self.me };
                self.next_round = self.next_round.saturating_add(1);
                // Nothing can have been accepted below the lowest ballot, so that needs no promises.
                PaxosRequest {
                    ballot,
                    value: (ballot == Ballot::default()).then(|| Arc::clone(own)),
                    dead: dead.into(),
                }
            }
        };
        let (granted, latest) = Default::default();
        self.phase =
            Some(BallotPhase { request: request.clone(), since: now, granted, latest, is_outbid: false });
        Some(request)
    }

    pub fn chosen(&self) -> Option<Arc<Decision>> {
        self.phase.as_ref().filter(|phase| self.has_quorum(phase))?.request.value.clone()
    }

    fn has_quorum(&self, BallotPhase { granted, request, .. }: &BallotPhase) -> bool {
        self.electorate.is_quorum(granted, &request.dead)
    }
}

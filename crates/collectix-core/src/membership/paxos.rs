//! The two roles of Paxos.
//!
//! A quorum is a majority, or exactly half with rank 0 in it, or everyone who is not dead. Any two of
//! those share a member unless all who knew the earlier outcome have died. The third kind lets the last
//! rank standing go on; a minority that is merely cut off never does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Decision;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    round: u64,
    proposer: usize,
}

/// Asks for a promise, or with a value for its acceptance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    ballot: Ballot,
    pub(super) value: Option<Arc<Decision>>,
    /// Whom this ballot's quorums may leave out. An acceptor that answers stops listening to them.
    pub(super) dead: Arc<[usize]>,
}

/// An acceptor's state after a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Response {
    promised: Ballot,
    pub(super) accepted: Option<(Ballot, Arc<Decision>)>,
}

#[derive(Default)]
pub(super) struct Acceptor(Response);

impl Acceptor {
    pub fn answer(&mut self, Request { ballot, value, .. }: Request) -> Response {
        if ballot >= self.0.promised {
            self.0.promised = ballot;
            self.0.accepted = value.map(|value| (ballot, value)).or(self.0.accepted.take());
        }
        self.0.clone()
    }
}

pub(super) struct Proposer {
    me: usize,
    size: usize,
    next_round: u64,
    attempt: Option<Attempt>,
}

/// One phase of one ballot.
struct Attempt {
    request: Request,
    since: Duration,
    granted: BTreeSet<usize>,
    /// The latest value that a promiser had accepted.
    latest: Option<(Ballot, Arc<Decision>)>,
    is_outbid: bool,
}

impl Proposer {
    pub fn new(me: usize, size: usize) -> Self {
        Self { me, size, next_round: 0, attempt: None }
    }

    pub fn hear(&mut self, from: usize, Response { promised, accepted }: Response) {
        self.next_round = self.next_round.max(promised.round.saturating_add(1));
        let Some(attempt) = &mut self.attempt else { return };
        let ballot = attempt.request.ballot;
        attempt.is_outbid |= promised > ballot;
        if attempt.request.value.is_some() {
            attempt.granted.extend(accepted.filter(|&(at, _)| at == ballot).map(|_| from));
        } else if promised == ballot {
            attempt.granted.insert(from);
            attempt.latest = attempt.latest.take().into_iter().chain(accepted).max_by_key(|&(at, _)| at);
        }
    }

    /// What to ask of every acceptor now, if anything. `own` is proposed if nothing else may have been chosen.
    pub fn next_request(
        &mut self,
        own: &Arc<Decision>,
        dead: &[usize],
        now: Duration,
        pause: Duration,
    ) -> Option<Request> {
        let request = match &self.attempt {
            Some(attempt) if self.has_quorum(attempt) => {
                let value = attempt.latest.as_ref().map_or(own, |(_, value)| value);
                attempt
                    .request
                    .value
                    .is_none()
                    .then(|| Request { value: Some(Arc::clone(value)), ..attempt.request.clone() })?
            }
            // A higher rank waits longer, so that two who both think they lead do not outbid each other for ever.
            Some(attempt)
                if attempt.is_outbid && now - attempt.since < pause * (1 + self.me.min(3) as u32) =>
            {
                return None;
            }
            Some(attempt) if !attempt.is_outbid && *attempt.request.dead == *dead => return None,
            _ => {
                let ballot = Ballot { round: self.next_round, proposer: self.me };
                self.next_round = self.next_round.saturating_add(1);
                // Nothing can have been accepted below the lowest ballot, so that needs no promises.
                Request {
                    ballot,
                    value: (ballot == Ballot::default()).then(|| Arc::clone(own)),
                    dead: dead.into(),
                }
            }
        };
        let (granted, latest) = Default::default();
        self.attempt =
            Some(Attempt { request: request.clone(), since: now, granted, latest, is_outbid: false });
        Some(request)
    }

    pub fn chosen(&self) -> Option<Arc<Decision>> {
        self.attempt.as_ref().filter(|attempt| self.has_quorum(attempt))?.request.value.clone()
    }

    fn has_quorum(&self, Attempt { granted, request, .. }: &Attempt) -> bool {
        is_quorum(granted, &request.dead, self.size)
    }
}

pub(super) fn is_quorum(members: &BTreeSet<usize>, dead: &[usize], size: usize) -> bool {
    let tie_break = usize::from(members.contains(&0));
    2 * members.len() + tie_break > size
        || (0..size).all(|rank| members.contains(&rank) || dead.binary_search(&rank).is_ok())
}

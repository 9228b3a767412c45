//! The life of a rank's connections, from the first dial to the loss, with no I/O and no clock.
//!
//! A driver reports what happens through `handle_*`, and then carries out every [`Action`] that
//! [`poll_action`](Connections::poll_action) yields. The Transport actor, the transport of in-process ranks
//! and the simulator are the three drivers.
//!
//! ```text
//!          connect             handshake succeeds           goodbye or error
//!   Idle ──────────▶ Dialling ───────────────────▶ Open ───────────────────▶ Closed
//!    │                 │  ▲                          ▲
//!    │ hello           ▼  │ timer                    │
//!    │                Backoff                        │
//!    └─────────────▶ Accepting ──────────────────────┘
//! ```
//!
//! A handshake that is hung up on or crossed is tried again. Any other failure of one closes the connection.
//!
//! Invariants:
//!
//! - Either rank may dial. When both do, the lower rank's dial is accepted and the higher rank's is rejected,
//!   so the two ranks never open different connections.
//! - A peer has at most one handshake that counts. The outcome of an earlier [`Attempt`] is ignored.
//! - A peer is reported open at most once and disconnected at most once. Its messages come between the two.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::control::ControlMessage;
use crate::fault::DisconnectReason;

/// How long a rank waits before it dials again. A dial that crossed its own normally arrives well within this.
pub const REDIAL_DELAY: Duration = Duration::from_millis(100);

/// Tells one handshake with a peer from the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attempt(u16);

/// Why an acceptor turns a dialler away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rejection {
    /// Another connection between the two ranks is open or opening.
    Crossed,
    /// The acceptor has already reported the dialler as disconnected.
    Closed,
}

/// What a driver saw when a handshake or an open connection ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// The peer said that it is ending in good order.
    Goodbye,
    /// The peer's host said that nothing listens at its address.
    Refused,
    /// The peer turned this rank's dial away.
    Rejected(Rejection),
    /// The other end closed or reset the connection.
    HungUp,
    /// What is described here arrived, and breaks the protocol.
    Corrupt(String),
    /// Any other error, such as a timeout or a missing route.
    Failed(String),
}

/// What a driver must do. `I` is the driver's handle on an incoming dial, and `L` on a connection that has opened.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Action<I, L> {
    /// Dial the peer, and give the outcome to [`Connections::handle_handshake`].
    Dial { peer: usize, attempt: Attempt },
    /// Complete the handshake of an incoming dial, and give the outcome to [`Connections::handle_handshake`].
    Accept { peer: usize, attempt: Attempt, incoming: I },
    /// Tell the dialler why it is turned away, and close its connection.
    Reject { peer: usize, rejection: Rejection, incoming: I },
    /// Call [`Connections::handle_timeout`] after the delay.
    SetTimer { peer: usize, attempt: Attempt, delay: Duration },
    /// Give the link to the engine, and start reading the peer's messages.
    Open { peer: usize, link: L },
    /// Send a message over the open connection.
    Send { peer: usize, message: ControlMessage },
    /// Give a message to the engine.
    Deliver { peer: usize, message: ControlMessage },
    /// Tell the engine that the peer is gone.
    Disconnect { peer: usize, reason: DisconnectReason },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum State {
    #[default]
    Idle,
    Dialling,
    /// Waiting to dial again.
    Backoff,
    /// If this rank needs the connection too, it dials when the handshake is hung up on.
    Accepting {
        is_needed: bool,
    },
    Open,
    Closed,
}

/// What is kept for one peer. A large simulation has millions of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Connection {
    state: State,
    attempt: Attempt,
}

impl Connection {
    fn begin_attempt(&mut self, state: State) -> Attempt {
        *self = Self { state, attempt: Attempt(self.attempt.0.wrapping_add(1)) };
        self.attempt
    }
}

/// One rank's connections to its peers. `I` and `L` are as in [`Action`].
#[derive(Clone, Debug)]
pub struct Connections<I, L> {
    me: usize,
    peers: FxHashMap<u32, Connection>,
    actions: VecDeque<Action<I, L>>,
}

impl<I, L> Connections<I, L> {
    /// The connections of world rank `me`, which has none yet.
    pub fn new(me: usize) -> Self {
        Self { me, peers: FxHashMap::default(), actions: VecDeque::new() }
    }

    /// Asks for a connection to a peer. Asking again changes nothing.
    pub fn connect(&mut self, peer: usize) {
        match &mut self.connection(peer).state {
            State::Idle => self.dial(peer),
            State::Accepting { is_needed } => *is_needed = true,
            State::Dialling | State::Backoff | State::Open | State::Closed => {}
        }
    }

    /// Takes a dial from a peer that has proved who it is.
    pub fn handle_hello(&mut self, peer: usize, incoming: I) {
        let peer_has_priority = peer < self.me;
        let connection = self.connection(peer);
        let action = match connection.state {
            State::Idle => {
                let attempt = connection.begin_attempt(State::Accepting { is_needed: false });
                Action::Accept { peer, attempt, incoming }
            }
            State::Dialling | State::Backoff if peer_has_priority => {
                let attempt = connection.begin_attempt(State::Accepting { is_needed: true });
                Action::Accept { peer, attempt, incoming }
            }
            State::Closed => Action::Reject { peer, rejection: Rejection::Closed, incoming },
            _ => Action::Reject { peer, rejection: Rejection::Crossed, incoming },
        };
        self.actions.push_back(action);
    }

    /// Takes the outcome of a [`Dial`](Action::Dial) or an [`Accept`](Action::Accept).
    pub fn handle_handshake(&mut self, peer: usize, attempt: Attempt, outcome: Result<L, Ending>) {
        let connection = self.connection(peer);
        let is_needed = match connection.state {
            _ if connection.attempt != attempt => return,
            State::Dialling => true,
            State::Accepting { is_needed } => is_needed,
            State::Idle | State::Backoff | State::Open | State::Closed => return,
        };
        match outcome {
            Ok(link) => {
                connection.state = State::Open;
                self.actions.push_back(Action::Open { peer, link });
            }
            // A hang-up proves nothing yet: the peer may be exiting or overloaded. The next dial will tell.
            Err(Ending::HungUp | Ending::Rejected(Rejection::Crossed)) if is_needed => {
                connection.state = State::Backoff;
                self.actions.push_back(Action::SetTimer { peer, attempt, delay: REDIAL_DELAY });
            }
            Err(Ending::HungUp | Ending::Rejected(Rejection::Crossed)) => connection.state = State::Idle,
            // Whatever answered has not proved that it is the peer, so the peer is not to blame for it.
            Err(Ending::Corrupt(what)) => self.close(peer, Ending::Failed(what)),
            Err(ending) => self.close(peer, ending),
        }
    }

    /// Takes the end of a [`SetTimer`](Action::SetTimer)'s delay.
    pub fn handle_timeout(&mut self, peer: usize, attempt: Attempt) {
        if *self.connection(peer) == (Connection { state: State::Backoff, attempt }) {
            self.dial(peer);
        }
    }

    /// Takes a message from an open connection.
    ///
    /// A probe is answered here, however busy the engine is. That is how a busy rank is told from a stopped one.
    pub fn handle_message(&mut self, peer: usize, message: ControlMessage) {
        if self.connection(peer).state == State::Open {
            if matches!(message, ControlMessage::Probe { .. }) {
                self.actions.push_back(Action::Send { peer, message: ControlMessage::Heartbeat });
            }
            self.actions.push_back(Action::Deliver { peer, message });
        }
    }

    /// Takes the end of an open connection.
    pub fn handle_ending(&mut self, peer: usize, ending: Ending) {
        if self.connection(peer).state == State::Open {
            self.close(peer, ending);
        }
    }

    /// The next thing for the driver to do.
    pub fn poll_action(&mut self) -> Option<Action<I, L>> {
        self.actions.pop_front()
    }

    fn dial(&mut self, peer: usize) {
        let attempt = self.connection(peer).begin_attempt(State::Dialling);
        self.actions.push_back(Action::Dial { peer, attempt });
    }

    fn close(&mut self, peer: usize, ending: Ending) {
        let reason = match ending {
            Ending::Goodbye => DisconnectReason::Left,
            Ending::Refused => DisconnectReason::Vanished,
            Ending::HungUp => DisconnectReason::Died,
            Ending::Rejected(_) => {
                DisconnectReason::Unreachable(format!("it has given up on rank {}", self.me))
            }
            Ending::Corrupt(what) => DisconnectReason::Corrupt(what),
            Ending::Failed(why) => DisconnectReason::Unreachable(why),
        };
        self.connection(peer).state = State::Closed;
        self.actions.push_back(Action::Disconnect { peer, reason });
    }

    fn connection(&mut self, peer: usize) -> &mut Connection {
        self.peers.entry(peer as u32).or_default()
    }
}

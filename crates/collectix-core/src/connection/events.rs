//! What passes between [`Connections`](super::Connections) and its driver.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::control::ControlMessage;
use crate::fault::DisconnectReason;

/// Tells one handshake with a peer from the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attempt(pub(super) u16);

impl Attempt {
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// What a dial is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Intent {
    /// The dialler has no link to the peer yet.
    Open,
    /// The dialler has a link, and replaces its broken connection.
    Resume,
}

/// Why an acceptor turns a dialler away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rejection {
    /// Another handshake between the two ranks takes precedence.
    Crossed,
    /// The acceptor has already reported the dialler as disconnected.
    Closed,
    /// The acceptor has ended, and opens no new link.
    Left,
    /// The acceptor has yet to hear that the dialler was admitted to the job.
    Unknown,
}

/// What a driver saw when a handshake failed, or when an open connection did.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// The peer said that it is ending in good order.
    Goodbye,
    /// The peer's host said that nothing listens at its address.
    Refused,
    /// The peer turned this rank's dial away.
    Rejected(Rejection),
    /// The two ranks have no type of link in common, for this reason.
    Declined(String),
    /// What is described here arrived undamaged from the peer, and breaks the protocol.
    Corrupt(String),
    /// The connection was closed in order, by the peer or by anything between the two.
    Finished,
    /// The connection was reset, or ended in any other way.
    HungUp,
    /// Nothing came back in time.
    Silent,
    /// Bytes arrived that fail their checksum.
    Damaged,
    /// Any other error that may pass, such as a missing route.
    Failed(String),
}

impl Ending {
    /// Whether another dial would be in vain.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Goodbye | Self::Refused | Self::Declined(_) | Self::Corrupt(_) => true,
            Self::Rejected(rejection) => matches!(rejection, Rejection::Closed | Rejection::Left),
            Self::Finished | Self::HungUp | Self::Silent | Self::Damaged | Self::Failed(_) => false,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Goodbye => "the peer has left",
            Self::Refused => "nothing listens at the peer's address",
            Self::Rejected(_) => "the peer rejected the dial",
            Self::Finished | Self::HungUp => "the connection was closed or reset",
            Self::Silent => "the connection went silent",
            Self::Damaged => "damaged bytes arrived",
            Self::Declined(text) | Self::Corrupt(text) | Self::Failed(text) => text,
        })
    }
}

/// What a driver must do. `I` is the driver's handle on an incoming dial, and `L` on the result of a handshake.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Action<I, L> {
    /// Dial the peer, and give the outcome to [`handle_handshake`](super::Connections::handle_handshake). Every dial
    /// that is to open a link must offer the same link, because the peer may have accepted an earlier one.
    Dial { peer: usize, attempt: Attempt, intent: Intent },
    /// Answer an incoming dial, and give the outcome to [`handle_handshake`](super::Connections::handle_handshake).
    /// Once the dialler may have the answer, the outcome must be a success. A later failure is a broken connection.
    Accept { peer: usize, attempt: Attempt, incoming: I },
    /// Tell the dialler why it is turned away, and close its connection.
    Reject { peer: usize, rejection: Rejection, incoming: I },
    /// Call [`handle_timeout`](super::Connections::handle_timeout) after the delay.
    SetTimer { peer: usize, attempt: Attempt, delay: Duration },
    /// Give the link to the engine, and start reading the peer's messages.
    Open { peer: usize, link: L },
    /// Carry on over the new connection, and send again whatever the peer has not acknowledged.
    Resume { peer: usize, link: L },
    /// Send a message to the peer.
    Send { peer: usize, message: ControlMessage },
    /// Give a message to the engine.
    Deliver { peer: usize, message: ControlMessage },
    /// Tell the engine why a link has not opened yet, so that a call that times out can say so.
    ReportDialFailure { peer: usize, why: String },
    /// Tell the engine that the peer is gone.
    Disconnect { peer: usize, reason: DisconnectReason },
}

//! The actors of a rank: its Scheduler, its Transport, and a Stream actor for each device.

pub(crate) mod local_transport;
mod runtime;
pub(crate) mod scheduler;
mod stream;
pub(crate) mod transport;

use actix::Message;

/// What a rank asks of its transport.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum TransportRequest {
    /// Open a link from one of the transport's ranks to a peer.
    Dial { from: usize, to: usize },
    /// One of the rank's groups has failed.
    NoteFailure,
    /// The rank has ended.
    HangUp,
}

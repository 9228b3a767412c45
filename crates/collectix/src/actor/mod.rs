//! The actors of a rank: its Scheduler, its Transport, and a Stream actor for each device.

pub(crate) mod local_transport;
mod runtime;
pub(crate) mod scheduler;
mod stream;
pub(crate) mod transport;

use std::sync::Arc;

use actix::Message;
use collectix_core::growth::Applicant;
use collectix_core::roster::Roster;

/// What a rank asks of its transport.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum TransportRequest {
    /// Open a link from one of the transport's ranks to a peer.
    Dial { from: usize, to: usize },
    /// One of the rank's groups has failed.
    NoteFailure,
    /// The job has these members now, of which the last are the given newcomers.
    Regrouped(Arc<Roster>, Vec<Applicant>),
    /// The rank has ended.
    HangUp,
}

//! The actors of a rank: its Scheduler, its Transport, and a Stream actor for each device.

pub(crate) mod local_transport;
mod runtime;
pub(crate) mod scheduler;
mod stream;
pub(crate) mod transport;
#[cfg(test)]
mod transport_tests;

use actix::Message;

/// Asks a transport for a link from one of its ranks to a peer.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Dial {
    pub from: usize,
    pub to: usize,
}

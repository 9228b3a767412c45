//! The connections between ranks.
//!
//! Two ranks share a [`Link`] for frames, which whoever drives the engine uses directly, and a
//! [`ControlChannel`] for everything else, which the transport reads whatever the engine is doing.

mod conduit;
pub(crate) mod control;
pub(crate) mod greeting;
pub(crate) mod handshake;
pub(crate) mod ring;
pub(crate) mod tcp;
#[cfg(any(test, fuzzing))]
pub(crate) mod tcp_fuzz;

use std::net::TcpStream;

use collectix_core::control::ControlMessage;

pub(crate) use self::conduit::Conduit;

/// A link that can wake its rank.
pub trait Link: collectix_core::link::Link + Send {
    /// Asks to be woken when there is something to read, or else room to send. What happened before
    /// this call may wake nobody, so the caller must look once more before it sleeps.
    fn watch(&mut self, for_room: bool) -> Wake<'_>;
}

/// How the waking will happen.
pub enum Wake<'a> {
    /// The peer will ring this rank's line.
    Bell,
    /// This socket will become ready.
    Socket(&'a TcpStream),
    /// It will not, as the link has broken.
    Never,
}

/// The way to a peer's scheduler. No method blocks, and messages arrive in order.
pub trait ControlChannel: Send + Sync {
    /// Passes a notice to the peer's engine.
    fn tell(&self, notice: ControlMessage);
    /// Wakes the peer to look at its links.
    fn ring(&self);
    /// Says that this rank is ending in good order.
    fn farewell(&self);
}

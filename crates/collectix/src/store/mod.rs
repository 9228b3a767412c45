//! The key-value store through which ranks find each other.
//!
//! It speaks the wire protocol of PyTorch's `TCPStore`, because under `torchrun` the agent's own
//! store already holds the master port. Either end may be PyTorch's.

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod protocol;
mod server;
mod session;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use client::Client;
pub(crate) use server::Server;

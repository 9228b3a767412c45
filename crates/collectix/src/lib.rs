//! An actor-based async runtime for collective communication.

pub mod launch;
mod platform;
mod store;

//! An actor-based async runtime for collective communication.

mod store;

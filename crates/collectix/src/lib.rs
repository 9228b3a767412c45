//! An actor-based async runtime for collective communication.

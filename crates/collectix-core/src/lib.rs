//! The parts of collectix that need no I/O, clock or thread.

pub mod algorithm;
pub mod cost;
pub mod dtype;
pub mod plan;
pub mod reduce;
pub mod topology;
pub mod verify;

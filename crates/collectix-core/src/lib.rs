//! The parts of collectix that need no I/O, clock or thread.

pub mod plan;
pub mod topology;

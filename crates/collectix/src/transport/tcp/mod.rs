//! The link between any two processes: a TCP connection of its own.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;
mod socket;

pub(crate) use self::link::TcpLink;

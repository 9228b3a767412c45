//! The parts of [collectix](https://docs.rs/collectix) that need no I/O, clock or thread.
//!
//! **This crate is internal.** Whatever `collectix` does not re-export may change in any release.
//!
//! An [`algorithm`] writes a [`plan`], which [`verify`] can prove right and [`cost`] chooses among.
//! The [`engine`] runs plans over any [`link`], with the kernels of [`reduce`].

pub mod algorithm;
pub mod call;
pub mod connection;
pub mod control;
pub mod copy;
pub mod cost;
pub mod critical;
pub mod dtype;
pub mod dump;
pub mod engine;
pub mod fault;
pub mod frame;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod layout;
pub mod link;
pub mod membership;
pub mod name;
pub mod operation;
pub mod plan;
pub mod recorder;
pub mod reduce;
pub mod rma;
pub mod roster;
pub mod signature;
pub mod text;
pub mod topology;
pub mod verify;

//! A small character-level language model in plain Rust, trained on many ranks at once.
//!
//! Only [`trainer`] and [`recovery`] talk to other ranks: start reading there.

pub mod adam;
pub mod corpus;
mod layer;
pub mod model;
pub mod recovery;
pub mod trainer;

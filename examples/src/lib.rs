//! What the examples share: a small character-level language model in plain Rust, and the plumbing of the
//! two transformers.
//!
//! [`trainer`] is the loop that runs on many ranks at once: start reading there.

pub mod adam;
pub mod corpus;
pub mod layer;
pub mod model;
pub mod report;
pub mod trainer;
#[cfg(any(feature = "burn", feature = "candle"))]
pub mod transformer;

/// Has the tests compile the manual's programs, and run those that need no other rank.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/guides/first-job.md")]
    struct FirstJob;
    #[cfg(feature = "candle")]
    #[doc = include_str!("../../docs/guides/training.md")]
    struct Training;
    #[doc = include_str!("../../docs/guides/service.md")]
    struct Service;
    #[doc = include_str!("../../docs/guides/gpus.md")]
    struct Gpus;
    #[doc = include_str!("../../docs/guides/stuck-job.md")]
    struct StuckJob;
    #[doc = include_str!("../../docs/guides/simulator.md")]
    struct Simulator;
    #[doc = include_str!("../../docs/compression.md")]
    struct Compression;
}

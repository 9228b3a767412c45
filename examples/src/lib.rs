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

/// Has the tests compile the guide's program.
#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/elastic.md")]
struct ElasticGuide;

/// Has the tests compile and run the programs of these pages.
#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../../docs/compression.md")]
    struct Compression;
    #[doc = include_str!("../../docs/simulator.md")]
    struct Simulator;
}

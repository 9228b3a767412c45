//! The calls that `bench` times and `sim` predicts.

mod memory;
mod operation;
pub mod size;
mod trial;

use clap::ValueEnum;
use collectix::{Codec, Element, Group};
use collectix_core::dtype::{NoMemory, try_zeroed};

pub use self::memory::Memory;
pub use self::operation::{Number, Operation};
pub use self::trial::Trial;
use crate::Outcome;

#[derive(Clone, Copy, ValueEnum)]
pub enum Api {
    Blocking,
    Async,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Compression {
    None,
    Bf16,
    Int8,
    Int4,
}

impl Compression {
    pub fn codec(self) -> Option<Codec> {
        match self {
            Self::None => None,
            Self::Bf16 => Some(Codec::Bf16),
            Self::Int8 => Some(Codec::Int8),
            Self::Int4 => Some(Codec::Int4),
        }
    }
}

/// How the command line spells a value.
pub fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// A buffer of zeros. Its length is the user's choice, so a lack of memory is an error and not an abort.
pub fn allocate<T: Element>(group: &Group, len: usize) -> Outcome<Vec<T>> {
    try_zeroed(len).map_err(|NoMemory(bytes)| {
        format!(
            "rank {} has no memory for a buffer of {}; give a smaller size",
            group.rank(),
            size::show(bytes)
        )
        .into()
    })
}

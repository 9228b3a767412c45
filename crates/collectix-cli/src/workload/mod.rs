//! The calls that `bench` times and `sim` predicts.

mod operation;
pub mod size;
mod trial;

use clap::ValueEnum;

pub use self::operation::{Number, Operation};
pub use self::trial::Trial;

#[derive(Clone, Copy, ValueEnum)]
pub enum Api {
    Blocking,
    Async,
}

/// How the command line spells a value.
pub fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

//! The calls that can be timed, and the elements that they can be timed on.

use clap::ValueEnum;
use collectix::{Element, bf16, f16};

use self::Operation::*;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Scan,
    ExclusiveScan,
    Barrier,
    /// Each rank sends to the next and receives from the last
    SendRecv,
}

impl Operation {
    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the share of the buffer that
    /// must cross the busiest link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | Gather | Scatter | ReduceScatter | AllToAll => others,
            Reduce | Broadcast | Scan | ExclusiveScan | Barrier | SendRecv => 1.0,
        }
    }
}

/// An element that can be made from a small whole number, rounding once.
pub trait Number: Element + PartialEq + std::fmt::Display {
    fn of(value: usize) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $convert:expr),*) => {$(
        impl Number for $type {
            fn of(value: usize) -> Self {
                $convert(value as f32)
            }
        }
    )*};
}

numbers!(f32: f32::from, f64: f64::from, f16: f16::from_f32, bf16: bf16::from_f32, i32: |value| value as i32);

//! The calls that can be timed, and the elements that they can be timed on.

use clap::ValueEnum;
use collectix::ReduceOp::Sum;
use collectix::{BufferMut, Element, Group, Result, bf16, f16};

use self::Operation::*;

pub(super) const ROOT: usize = 0;
pub(super) const TAG: u32 = 0;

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

    /// The lengths of the input, which is empty for a call in place, and of the output. `count` is rounded
    /// down to a multiple of the ranks if the call divides it.
    pub fn lengths(self, count: usize, ranks: usize) -> (usize, usize) {
        let part = count / ranks;
        let whole = part * ranks;
        match self {
            AllGather | Gather => (part, whole),
            Scatter | ReduceScatter => (whole, part),
            AllToAll => (whole, whole),
            SendRecv => (count, count),
            AllReduce | Reduce | Broadcast | Scan | ExclusiveScan | Barrier => (0, count),
        }
    }

    /// A call that takes its buffers and gives them back. It is awaited, or if `BLOCKS` waited for.
    pub async fn call<B, const BLOCKS: bool>(self, group: &Group, (input, output): (B, B)) -> Result<(B, B)>
    where
        B: BufferMut + 'static,
    {
        macro_rules! finish {
            ($work:expr) => {
                if BLOCKS { $work.wait()? } else { $work.await? }
            };
        }
        Ok(match self {
            AllReduce => (input, finish!(group.all_reduce(output, Sum))),
            Reduce => (input, finish!(group.reduce(output, Sum, ROOT))),
            Broadcast => (input, finish!(group.broadcast(output, ROOT))),
            AllGather => finish!(group.all_gather_into(input, output)),
            Gather => finish!(group.gather_into(input, output, ROOT)),
            Scatter => finish!(group.scatter_into(input, output, ROOT)),
            ReduceScatter => finish!(group.reduce_scatter_into(input, output, Sum)),
            AllToAll => finish!(group.all_to_all_into(input, output)),
            Scan => (input, finish!(group.scan(output, Sum))),
            ExclusiveScan => (input, finish!(group.exclusive_scan(output, Sum))),
            Barrier => {
                finish!(group.barrier());
                (input, output)
            }
            SendRecv => {
                let (next, previous) = neighbours(group);
                let (sent, received) = (group.send(input, next, TAG), group.recv(output, previous, TAG));
                (finish!(sent), finish!(received))
            }
        })
    }
}

/// The next rank around a ring, and the one before.
pub(super) fn neighbours(group: &Group) -> (usize, usize) {
    let (me, last) = (group.rank(), group.size() - 1);
    (if me == last { 0 } else { me + 1 }, me.checked_sub(1).unwrap_or(last))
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

//! The calls that can be timed, and the elements that they can be timed on.

use std::sync::LazyLock;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use collectix::ReduceOp::Avg;
use collectix::untyped::Collective::{self, *};
use collectix::untyped::Descriptor;
use collectix::{BufferMut, Element, Group, Result, Transfer, bf16, f16};

/// That of a [`Descriptor`] that names none.
pub(super) const ROOT: usize = 0;
const TAG: u32 = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Collective(Collective),
    /// A compressed call averages. Call after call of a sum would end in infinities, for which a codec is slower.
    Average(Collective),
    SendRecv,
}

impl ValueEnum for Operation {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Operation>> = LazyLock::new(|| {
            Collective::ALL.iter().copied().map(Operation::Collective).chain([Operation::SendRecv]).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Collective(collective) | Self::Average(collective) => {
                PossibleValue::new(<&str>::from(collective))
            }
            Self::SendRecv => {
                PossibleValue::new("send_recv").help("Each rank sends to the next and receives from the last")
            }
        })
    }
}

impl Operation {
    pub const BARRIER: Self = Self::Collective(Barrier);

    pub fn can_compress(self) -> bool {
        matches!(self, Self::Collective(AllReduce | ReduceScatter))
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the share of the buffer that
    /// must cross the busiest link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Collective(AllReduce) => 2.0 * others,
            Self::Collective(AllGather | Gather | Scatter | ReduceScatter | AllToAll) => others,
            _ => 1.0,
        }
    }

    /// The lengths of the input, which is empty for a call in place, and of the output. `count` is rounded
    /// down to a multiple of the ranks if the call divides it.
    pub fn lengths(self, count: usize, ranks: usize) -> (usize, usize) {
        match self {
            Self::Collective(collective) | Self::Average(collective) => {
                Descriptor::of(collective).lengths_for(count, ranks).into()
            }
            Self::SendRecv => (count, count),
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
            Self::Collective(collective) => {
                finish!(group.start_into(Descriptor::of(collective), input, output))
            }
            Self::Average(collective) => {
                finish!(group.start_into(Descriptor::of(collective).op(Avg), input, output))
            }
            Self::SendRecv => {
                let (next, previous) = neighbours(group);
                let (sent, received) = (group.send(input, next, TAG), group.recv(output, previous, TAG));
                (finish!(sent), finish!(received))
            }
        })
    }

    /// The same call on borrowed slices.
    #[inline]
    pub fn call_blocking<T: Element>(self, group: &Group, input: &[T], output: &mut [T]) -> Result<()> {
        match self {
            Self::Collective(collective) => group.run_into(Descriptor::of(collective), input, output),
            Self::Average(collective) => group.run_into(Descriptor::of(collective).op(Avg), input, output),
            Self::SendRecv => {
                let (to, from) = neighbours(group);
                group.blocking().batch([
                    Transfer::Send { buffer: input, to, tag: TAG },
                    Transfer::Recv { buffer: output, from, tag: TAG },
                ])
            }
        }
    }
}

/// The next rank around a ring, and the one before.
pub(super) fn neighbours(group: &Group) -> (usize, usize) {
    let (me, last) = (group.rank(), group.size() - 1);
    (if me == last { 0 } else { me + 1 }, me.checked_sub(1).unwrap_or(last))
}

/// An element that can be made from a small whole number, rounding once.
pub trait Number: Element + Into<f64> + std::fmt::Display {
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

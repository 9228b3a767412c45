//! The calls that can be timed, their buffers, and what they must compute.

use std::mem::take;

use clap::ValueEnum;
use collectix::ReduceOp::Sum;
use collectix::{Element, Group, Result, Transfer, bf16, f16};

use self::Operation::*;

const ROOT: usize = 0;
const TAG: u32 = 0;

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

/// What a rank contributes at an index. It is never zero, and is exact in every type.
fn contribution(rank: usize, index: usize) -> usize {
    rank % 61 + index % 7 + 1
}

/// One rank's buffers for one operation at one size.
pub struct Trial<T> {
    op: Operation,
    group: Group,
    /// Empty if the call is in place.
    input: Vec<T>,
    output: Vec<T>,
    part: usize,
}

impl<T: Number> Trial<T> {
    /// `count` is rounded down to a multiple of the ranks if the call divides it.
    pub fn new(op: Operation, group: Group, count: usize) -> Self {
        let part = count / group.size();
        let whole = part * group.size();
        let (input, output) = match op {
            AllGather | Gather => (part, whole),
            Scatter | ReduceScatter => (whole, part),
            AllToAll => (whole, whole),
            SendRecv => (count, count),
            AllReduce | Reduce | Broadcast | Scan | ExclusiveScan | Barrier => (0, count),
        };
        let mut trial =
            Self { op, group, input: vec![T::default(); input], output: vec![T::default(); output], part };
        trial.refill();
        trial
    }

    /// The size of the whole buffer.
    pub fn bytes(&self) -> usize {
        self.input.len().max(self.output.len()) * size_of::<T>()
    }

    pub fn refill(&mut self) {
        for (index, element) in self.input.iter_mut().enumerate().chain(self.output.iter_mut().enumerate()) {
            *element = T::of(contribution(self.group.rank(), index));
        }
    }

    #[inline]
    pub fn call(&mut self) -> Result<()> {
        let (next, previous) = self.neighbours();
        let (group, input, output) = (self.group.blocking(), &self.input[..], &mut self.output[..]);
        match self.op {
            AllReduce => group.all_reduce(output, Sum),
            Reduce => group.reduce(output, Sum, ROOT),
            Broadcast => group.broadcast(output, ROOT),
            AllGather => group.all_gather(input, output),
            Gather => group.gather(input, output, ROOT),
            Scatter => group.scatter(input, output, ROOT),
            ReduceScatter => group.reduce_scatter(input, output, Sum),
            AllToAll => group.all_to_all(input, output),
            Scan => group.scan(output, Sum),
            ExclusiveScan => group.exclusive_scan(output, Sum),
            Barrier => group.barrier(),
            SendRecv => group.batch([
                Transfer::Send { buffer: input, to: next, tag: TAG },
                Transfer::Recv { buffer: output, from: previous, tag: TAG },
            ]),
        }
    }

    pub async fn call_async(&mut self) -> Result<()> {
        let (next, previous) = self.neighbours();
        let (group, input, output) = (&self.group, take(&mut self.input), take(&mut self.output));
        (self.input, self.output) = match self.op {
            AllReduce => (input, group.all_reduce(output, Sum).await?),
            Reduce => (input, group.reduce(output, Sum, ROOT).await?),
            Broadcast => (input, group.broadcast(output, ROOT).await?),
            AllGather => group.all_gather_into(input, output).await?,
            Gather => group.gather_into(input, output, ROOT).await?,
            Scatter => group.scatter_into(input, output, ROOT).await?,
            ReduceScatter => group.reduce_scatter_into(input, output, Sum).await?,
            AllToAll => group.all_to_all_into(input, output).await?,
            Scan => (input, group.scan(output, Sum).await?),
            ExclusiveScan => (input, group.exclusive_scan(output, Sum).await?),
            Barrier => group.barrier().await.map(|()| (input, output))?,
            SendRecv => {
                let (sent, received) = (group.send(input, next, TAG), group.recv(output, previous, TAG));
                (sent.await?, received.await?)
            }
        };
        Ok(())
    }

    /// Compares the output of one call on refilled buffers with what it should be.
    pub fn check(&self) -> Result<(), String> {
        let (me, ranks, part) = (self.group.rank(), self.group.size(), self.part);
        let sums = |ranks| -> [usize; 7] {
            std::array::from_fn(|at| (0..ranks).map(|rank| contribution(rank, at)).sum())
        };
        let sums = sums(match self.op {
            Scan => me + 1,
            ExclusiveScan => me,
            _ => ranks,
        });
        let expected = |index: usize| match self.op {
            Reduce | Gather if me != ROOT => contribution(me, index),
            ExclusiveScan if me == 0 => contribution(me, index),
            AllReduce | Reduce | Scan | ExclusiveScan => sums[index % 7],
            ReduceScatter => sums[(me * part + index) % 7],
            Broadcast | Barrier => contribution(ROOT, index),
            AllGather | Gather => contribution(index / part, index % part),
            Scatter => contribution(ROOT, me * part + index),
            AllToAll => contribution(index / part, me * part + index % part),
            SendRecv => contribution(self.neighbours().1, index),
        };
        match self.output.iter().enumerate().find(|&(index, found)| *found != T::of(expected(index))) {
            Some((index, found)) => {
                Err(format!("wrong result on rank {me}: element {index} is {found}, not {}", expected(index)))
            }
            None => Ok(()),
        }
    }

    fn neighbours(&self) -> (usize, usize) {
        let (me, last) = (self.group.rank(), self.group.size() - 1);
        (if me == last { 0 } else { me + 1 }, me.checked_sub(1).unwrap_or(last))
    }
}

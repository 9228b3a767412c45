//! One rank's side of a benchmark: its buffers, its calls, and what they must compute.

use std::mem::take;

use collectix::device::{Device, DeviceBuffer, DeviceError};
use collectix::untyped::Collective::*;
use collectix::{BufferMut, Codec, Group, Result};
use futures::executor::block_on;

use super::Api;
use super::memory::{HostBuffer, Memory};
use super::operation::{Number, Operation, ROOT, neighbours};
use crate::Outcome;

/// What a rank contributes at an index. It is never zero, and is exact in every type.
fn contribution(rank: usize, index: usize) -> usize {
    rank % 61 + index % 7 + 1
}

/// The sum of the first ranks' contributions, in a time that does not grow with their number.
fn total(ranks: usize, index: usize) -> usize {
    let of_first = |count| (0..count).map(|rank| contribution(rank, index)).sum::<usize>();
    ranks / 61 * of_first(61) + of_first(ranks % 61)
}

/// One rank's buffers for one operation at one size.
pub struct Trial<T: Number> {
    op: Operation,
    group: Group,
    codec: Option<Codec>,
    /// Empty if the call is in place.
    input: HostBuffer<T>,
    output: HostBuffer<T>,
    part: usize,
    device: Option<Device>,
    /// The copies of `input` and `output` that the calls use instead, if there is a device.
    on_device: Option<(DeviceBuffer<T>, DeviceBuffer<T>)>,
}

impl<T: Number> Trial<T> {
    pub fn new(
        op: Operation,
        group: Group,
        memory: Memory,
        device: Option<Device>,
        count: usize,
    ) -> Outcome<Self> {
        let part = count / group.size();
        let (input, output) = op.lengths(count, group.size());
        let (input, output) =
            (HostBuffer::zeroed(memory, &group, input)?, HostBuffer::zeroed(memory, &group, output)?);
        let mut trial = Self { op, group, codec: None, input, output, part, device, on_device: None };
        trial.refill()?;
        Ok(trial)
    }

    pub fn compressed(self, codec: Option<Codec>) -> Self {
        match (self.op, codec) {
            (Operation::Collective(collective), Some(_)) => Self {
                op: Operation::Average(collective),
                group: self.group.compressed(codec),
                codec,
                ..self
            },
            _ => self,
        }
    }

    /// The size of the whole buffer.
    pub fn bytes(&self) -> usize {
        self.input.len().max(self.output.len()) * size_of::<T>()
    }

    pub fn refill(&mut self) -> Result<(), DeviceError> {
        for (index, element) in self.input.iter_mut().enumerate().chain(self.output.iter_mut().enumerate()) {
            *element = T::of(contribution(self.group.rank(), index));
        }
        if let Some(device) = &self.device {
            // The old ones go first, because the device may have no room for both.
            self.on_device = None;
            let upload = |elements| DeviceBuffer::from_slice(device, elements);
            self.on_device = Some((upload(&self.input)?, upload(&self.output)?));
        }
        Ok(())
    }

    /// Makes calls back to back. Their form is chosen here, outside the loops.
    pub fn repeat(&mut self, api: Api, calls: usize) -> Result<()> {
        match (self.on_device.take(), api) {
            (None, Api::Blocking) => {
                let (input, output) = (&self.input[..], &mut self.output[..]);
                (0..calls).try_for_each(|_| self.op.call_blocking(&self.group, input, output))?
            }
            (None, Api::Async) => match (&mut self.input, &mut self.output) {
                // A program passes the `Vec` itself. Moving the larger enum in and out of each call would be timed too.
                (HostBuffer::Heap(input), HostBuffer::Heap(output)) => {
                    let buffers = (take(input), take(output));
                    let (input, output) = self.repeat_owned::<_, false>(buffers, calls)?;
                    (self.input, self.output) = (HostBuffer::Heap(input), HostBuffer::Heap(output));
                }
                (input, output) => {
                    let buffers = (take(input), take(output));
                    (self.input, self.output) = self.repeat_owned::<_, false>(buffers, calls)?;
                }
            },
            (Some(buffers), Api::Blocking) => {
                self.on_device = Some(self.repeat_owned::<_, true>(buffers, calls)?)
            }
            (Some(buffers), Api::Async) => {
                self.on_device = Some(self.repeat_owned::<_, false>(buffers, calls)?)
            }
        }
        Ok(())
    }

    fn repeat_owned<B, const BLOCKS: bool>(&self, mut buffers: (B, B), calls: usize) -> Result<(B, B)>
    where
        B: BufferMut<Element = T> + 'static,
    {
        block_on(async {
            for _ in 0..calls {
                buffers = self.op.call::<B, BLOCKS>(&self.group, buffers).await?;
            }
            Ok(buffers)
        })
    }

    /// Makes one call on host memory, on the caller's executor.
    pub async fn call_once(&mut self) -> Result<()> {
        let buffers = (take(&mut self.input), take(&mut self.output));
        (self.input, self.output) = self.op.call::<_, false>(&self.group, buffers).await?;
        Ok(())
    }

    /// Compares the output of one call on refilled buffers with what it should be.
    pub fn check(&mut self) -> Outcome {
        if let Some((_, output)) = &self.on_device {
            self.output = HostBuffer::Heap(output.to_vec()?);
        }
        let (me, ranks, part) = (self.group.rank(), self.group.size(), self.part);
        let (collective, divisor) = match self.op {
            Operation::Collective(collective) => (Some(collective), 1.0),
            Operation::Average(collective) => (Some(collective), ranks as f64),
            Operation::SendRecv => (None, 1.0),
        };
        let summed = match collective {
            Some(Scan) => me + 1,
            Some(ExclusiveScan) => me,
            _ => ranks,
        };
        let sums: [usize; 7] = std::array::from_fn(|index| total(summed, index));
        let expected = |index: usize| {
            let Some(collective) = collective else { return contribution(neighbours(&self.group).1, index) };
            match collective {
                Reduce | Gather if me != ROOT => contribution(me, index),
                ExclusiveScan if me == 0 => contribution(me, index),
                AllReduce | Reduce | Scan | ExclusiveScan => sums[index % 7],
                ReduceScatter => sums[(me * part + index) % 7],
                Broadcast | Barrier => contribution(ROOT, index),
                AllGather | Gather => contribution(index / part, index % part),
                Scatter => contribution(ROOT, me * part + index),
                AllToAll => contribution(index / part, me * part + index % part),
            }
        };
        // A codec's bound, and the rounding of its result to a type of at least 8 bits.
        let share = |error: f64| 2.0 * error + error * error + 1.0 / 128.0;
        let tolerance = self.codec.map_or(0.0, |codec| share(codec.relative_error()) * sums[6] as f64);
        let is_right =
            |index, found: T| (found.into() * divisor - T::of(expected(index)).into()).abs() <= tolerance;
        match self.output.iter().enumerate().find(|&(index, &found)| !is_right(index, found)) {
            Some((index, found)) => Err(format!(
                "wrong result on rank {me}: element {index} is {found}, not {}",
                expected(index) as f64 / divisor
            )
            .into()),
            None => Ok(()),
        }
    }
}

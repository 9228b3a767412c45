//! The memory that gradients are summed in and sent from. After the first step it allocates nothing.

use std::iter::zip;
use std::mem::{swap, take};
use std::ops::Range;

use collectix::{Group, ReduceOp, Work, bf16};

use crate::pace::{LargeVec, Pacer};
use crate::values::Float;
use crate::{Options, Result, Wire};

pub(crate) struct Bucket {
    /// Holds this rank's weighted sum, then the average, and after a gather the weights.
    pub values: LargeVec<f32>,
    wire: WireBuffer,
}

/// What the collective is given.
enum WireBuffer {
    /// `values` itself, which a failure therefore loses.
    InPlace(Reduction<f32>),
    /// A copy, so that the step can be tried again after a failure.
    Copied(Reduction<f32>),
    Rounded(Reduction<bf16>),
}

impl Bucket {
    pub async fn new(len: usize, options: &Options, pacer: &mut Pacer) -> Self {
        let wire = match options.wire {
            Wire::F32 if options.survive => WireBuffer::Copied(Reduction::default()),
            Wire::F32 => WireBuffer::InPlace(Reduction::default()),
            Wire::Bf16 => WireBuffer::Rounded(Reduction::default()),
        };
        let mut values = LargeVec::default();
        values.set_len(len, pacer).await;
        Self { values, wire }
    }

    /// Starts summing over the ranks. If the `lengths` of their parts are given, each rank gets only its own.
    pub async fn send(&mut self, group: &Group, lengths: Option<&[usize]>, pacer: &mut Pacer) {
        match &mut self.wire {
            WireBuffer::InPlace(reduction) => {
                swap(&mut reduction.whole, &mut self.values);
                reduction.start(group, lengths, pacer).await;
            }
            WireBuffer::Copied(reduction) => {
                reduction.load(&self.values, pacer).await;
                reduction.start(group, lengths, pacer).await;
            }
            WireBuffer::Rounded(reduction) => {
                reduction.load(&self.values, pacer).await;
                reduction.start(group, lengths, pacer).await;
            }
        }
    }

    /// Waits for the sums.
    pub async fn receive(&mut self) -> Result<()> {
        match &mut self.wire {
            WireBuffer::InPlace(reduction) | WireBuffer::Copied(reduction) => reduction.end().await,
            WireBuffer::Rounded(reduction) => reduction.end().await,
        }
    }

    /// The squared norm of the sums that were received.
    pub async fn sum_of_squares(&mut self, pacer: &mut Pacer) -> f64 {
        match &mut self.wire {
            WireBuffer::InPlace(reduction) | WireBuffer::Copied(reduction) => {
                sum_of_squares(reduction.sums(), pacer).await
            }
            WireBuffer::Rounded(reduction) => sum_of_squares(reduction.sums(), pacer).await,
        }
    }

    /// Writes `factor` times the sums to the range `own` of `values`. The step cannot be tried again after this.
    pub async fn commit(&mut self, own: Range<usize>, factor: f32, pacer: &mut Pacer) {
        let values = &mut self.values;
        match &mut self.wire {
            WireBuffer::InPlace(reduction) | WireBuffer::Copied(reduction) => {
                swap(&mut reduction.whole, values);
                match &reduction.part {
                    Some(part) => assign_paced(&mut values[own], factor, part, pacer).await,
                    None => {
                        let scale =
                            |slice: Range<usize>| values[slice].iter_mut().for_each(|value| *value *= factor);
                        pacer.for_slices(own.len(), scale).await;
                    }
                }
            }
            WireBuffer::Rounded(reduction) => {
                assign_paced(&mut values[own], factor, reduction.sums(), pacer).await;
            }
        }
    }
}

/// The buffers of a collective, or the collective while it owns them.
#[derive(Default)]
struct Reduction<T: Float> {
    whole: LargeVec<T>,
    /// This rank's part of the sums, if the step is sharded.
    part: Option<LargeVec<T>>,
    in_flight: Option<InFlight<T>>,
}

enum InFlight<T: Float> {
    AllReduce(Work<LargeVec<T>>),
    ReduceScatter(Work<(LargeVec<T>, LargeVec<T>)>),
}

impl<T: Float> Reduction<T> {
    async fn load(&mut self, values: &[f32], pacer: &mut Pacer) {
        self.whole.set_len(values.len(), pacer).await;
        let whole = &mut self.whole[..];
        let round = |slice: Range<usize>| T::narrow_into(&mut whole[slice.clone()], &values[slice]);
        pacer.for_slices(values.len(), round).await;
    }

    async fn start(&mut self, group: &Group, lengths: Option<&[usize]>, pacer: &mut Pacer) {
        let whole = take(&mut self.whole);
        self.in_flight = Some(match lengths {
            None => InFlight::AllReduce(group.all_reduce(whole, ReduceOp::Sum)),
            Some(lengths) => {
                let mut part = self.part.take().unwrap_or_default();
                part.set_len(lengths[group.rank()], pacer).await;
                InFlight::ReduceScatter(group.reduce_scatter_uneven_into(whole, part, lengths, ReduceOp::Sum))
            }
        });
    }

    async fn end(&mut self) -> Result<()> {
        match self.in_flight.take().expect("a bucket is sent before it is awaited") {
            InFlight::AllReduce(work) => self.whole = work.await?,
            InFlight::ReduceScatter(work) => {
                let (whole, part) = work.await?;
                (self.whole, self.part) = (whole, Some(part));
            }
        }
        Ok(())
    }

    fn sums(&self) -> &[T] {
        self.part.as_ref().unwrap_or(&self.whole)
    }
}

pub(crate) fn assign<T: Float>(targets: &mut [f32], factor: f32, terms: &[T]) {
    zip(targets, terms).for_each(|(target, &term)| *target = factor * term.into());
}

async fn assign_paced<T: Float>(targets: &mut [f32], factor: f32, terms: &[T], pacer: &mut Pacer) {
    pacer.for_slices(terms.len(), |slice| assign(&mut targets[slice.clone()], factor, &terms[slice])).await;
}

pub(crate) fn add(targets: &mut [f32], factor: f32, terms: &[f32]) {
    zip(targets, terms).for_each(|(target, term)| *target += factor * term);
}

/// Keeps several partial sums so that the loop vectorises, and adds in a fixed order so that every machine gets
/// the same bits.
async fn sum_of_squares<T: Float>(values: &[T], pacer: &mut Pacer) -> f64 {
    const LANES: usize = 8;
    let square = |&value: &T| f64::from(value.into()) * f64::from(value.into());
    let mut sums = [0.0; LANES];
    let add_slice = |slice: Range<usize>| {
        for row in values[slice].as_chunks::<LANES>().0 {
            zip(&mut sums, row).for_each(|(sum, value)| *sum += square(value));
        }
    };
    pacer.for_slices(values.len(), add_slice).await;
    values.as_chunks::<LANES>().1.iter().map(square).chain(sums).sum()
}

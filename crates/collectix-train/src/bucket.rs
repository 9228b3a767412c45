//! The memory that gradients are summed in and sent from. After the first step it allocates nothing.

use std::iter::zip;
use std::mem::{swap, take};
use std::ops::Range;

use collectix::{Group, ReduceOp, Work, bf16};

use crate::feedback::Feedback;
use crate::large_vec::LargeVec;
use crate::pace::Pacer;
use crate::values::Float;
use crate::{Result, Wire};

#[derive(Default)]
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
    /// A copy, plus the errors of the last step. The feedback makes the collective.
    Coded(Reduction<f32>, Box<Feedback>),
}

impl Default for WireBuffer {
    fn default() -> Self {
        Self::InPlace(Reduction::default())
    }
}

impl Bucket {
    /// `may_retry` says whether `values` must outlive a failed collective.
    pub fn new(values: LargeVec<f32>, wire: Wire, may_retry: bool) -> Self {
        let wire = match (wire.codec(), wire) {
            (Some(codec), _) => WireBuffer::Coded(Reduction::default(), Box::new(Feedback::new(codec))),
            (None, Wire::Bf16) => WireBuffer::Rounded(Reduction::default()),
            (None, _) if may_retry => WireBuffer::Copied(Reduction::default()),
            (None, _) => WireBuffer::InPlace(Reduction::default()),
        };
        Self { values, wire }
    }

    pub fn feedback(&mut self) -> Option<&mut Feedback> {
        if let WireBuffer::Coded(_, feedback) = &mut self.wire { Some(feedback) } else { None }
    }

    /// Starts summing over the ranks. If the `lengths` of their parts are given, each rank gets only its own.
    pub async fn send(&mut self, group: &Group, lengths: Option<&[usize]>, pacer: &mut Pacer) {
        match &mut self.wire {
            WireBuffer::InPlace(reduction) => {
                swap(&mut reduction.whole, &mut self.values);
                reduction.start(group, lengths, pacer).await;
            }
            WireBuffer::Copied(reduction) => {
                reduction.load(&self.values, group, pacer).await;
                reduction.start(group, lengths, pacer).await;
            }
            WireBuffer::Rounded(reduction) => {
                reduction.load(&self.values, group, pacer).await;
                reduction.start(group, lengths, pacer).await;
            }
            WireBuffer::Coded(reduction, feedback) => {
                reduction.whole.set_len(self.values.len(), pacer).await;
                feedback.load(&mut reduction.whole, &self.values, pacer).await;
                let part = reduction.take_part(group, lengths, pacer).await;
                feedback.start(group, take(&mut reduction.whole), part);
            }
        }
    }

    /// Waits for the sums.
    pub async fn receive(&mut self) -> Result<()> {
        match &mut self.wire {
            WireBuffer::InPlace(reduction) | WireBuffer::Copied(reduction) => reduction.end().await,
            WireBuffer::Rounded(reduction) => reduction.end().await,
            WireBuffer::Coded(reduction, feedback) => {
                (reduction.whole, reduction.part) = feedback.end().await?;
                Ok(())
            }
        }
    }

    /// The squared norm of the sums that were received.
    pub fn sum_of_squares(&self) -> f64 {
        match &self.wire {
            WireBuffer::InPlace(reduction)
            | WireBuffer::Copied(reduction)
            | WireBuffer::Coded(reduction, _) => sum_of_squares(reduction.sums()),
            WireBuffer::Rounded(reduction) => sum_of_squares(reduction.sums()),
        }
    }

    /// Writes `factor` times the sums to the range `own` of `values`. The step cannot be tried again after this.
    ///
    /// `applied` is the share of the sums that goes into the update, and so the share of their rounding errors to feed back.
    pub fn commit(&mut self, own: Range<usize>, factor: f32, applied: f32) {
        self.feedback().into_iter().for_each(|feedback| feedback.apply(applied));
        let values = &mut self.values;
        match &mut self.wire {
            WireBuffer::InPlace(reduction)
            | WireBuffer::Copied(reduction)
            | WireBuffer::Coded(reduction, _) => {
                swap(&mut reduction.whole, values);
                match &reduction.part {
                    Some(part) => assign(&mut values[own], factor, part),
                    None => values.iter_mut().for_each(|value| *value *= factor),
                }
            }
            WireBuffer::Rounded(reduction) => assign(&mut values[own], factor, reduction.sums()),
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
    async fn load(&mut self, values: &[f32], group: &Group, pacer: &mut Pacer) {
        self.whole.set_shared_len(values.len(), group, pacer).await;
        let whole = &mut self.whole[..];
        let round = |slice: Range<usize>| T::narrow_into(&mut whole[slice.clone()], &values[slice]);
        pacer.for_slices(values.len(), round).await;
    }

    async fn start(&mut self, group: &Group, lengths: Option<&[usize]>, pacer: &mut Pacer) {
        let whole = take(&mut self.whole);
        self.in_flight = Some(match self.take_part(group, lengths, pacer).await {
            None => InFlight::AllReduce(group.all_reduce(whole, ReduceOp::Sum)),
            Some((part, lengths)) => {
                InFlight::ReduceScatter(group.reduce_scatter_uneven_into(whole, part, lengths, ReduceOp::Sum))
            }
        });
    }

    /// The buffer for this rank's part, and the lengths again, if the step is sharded.
    async fn take_part<'a>(
        &mut self,
        group: &Group,
        lengths: Option<&'a [usize]>,
        pacer: &mut Pacer,
    ) -> Option<(LargeVec<T>, &'a [usize])> {
        let (lengths, mut part) = (lengths?, self.part.take().unwrap_or_default());
        part.set_len(lengths[group.rank()], pacer).await;
        Some((part, lengths))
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

pub(crate) fn add(targets: &mut [f32], factor: f32, terms: &[f32]) {
    zip(targets, terms).for_each(|(target, term)| *target += factor * term);
}

/// Keeps several partial sums so that the loop vectorises, and adds in a fixed order so that every machine gets
/// the same bits.
fn sum_of_squares<T: Float>(values: &[T]) -> f64 {
    const LANES: usize = 8;
    let square = |&value: &T| f64::from(value.into()) * f64::from(value.into());
    let mut sums = [0.0; LANES];
    let (rows, rest) = values.as_chunks::<LANES>();
    for row in rows {
        zip(&mut sums, row).for_each(|(sum, value)| *sum += square(value));
    }
    rest.iter().map(square).chain(sums).sum()
}

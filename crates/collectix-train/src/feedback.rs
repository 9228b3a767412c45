//! Error feedback: what a codec's rounding takes from one sum is added to the next.
//!
//! The engine reports each rounding to the rank that made it, the second rounding of an all-reduce included. So over many
//! steps the applied gradients add up to the true ones, less one step's errors.

use std::iter::zip;
use std::mem::take;
use std::ops::Range;

use collectix::untyped::{Collective, Descriptor};
use collectix::{Codec, Group, Work};

use crate::Result;
use crate::large_vec::LargeVec;
use crate::pace::Pacer;

pub(crate) struct Feedback {
    codec: Codec,
    /// One for each element of the bucket. It is empty before the first sum, and after a failed one.
    errors: LargeVec<f32>,
    /// How much of the errors is owed: the share of their sum that was applied.
    share: f32,
    in_flight: Option<Work<[LargeVec<f32>; 3]>>,
}

impl Feedback {
    pub fn new(codec: Codec) -> Self {
        Self { codec, errors: LargeVec::default(), share: 0.0, in_flight: None }
    }

    /// Sets `whole` to `values` plus what is owed. Nothing is owed after that, until the new sum is [applied](Self::apply).
    pub async fn load(&mut self, whole: &mut [f32], values: &[f32], pacer: &mut Pacer) {
        self.errors.set_len(values.len(), pacer).await;
        let (errors, share) = (&mut self.errors[..], take(&mut self.share));
        let add = |slice: Range<usize>| {
            let terms = zip(&values[slice.clone()], &mut errors[slice.clone()]);
            zip(&mut whole[slice], terms)
                .for_each(|(sum, (value, error))| *sum = value + share * take(error));
        };
        pacer.for_slices(values.len(), add).await;
    }

    /// Starts to sum `whole` in place, or into `part` if that is given with the lengths of all ranks' parts.
    pub fn start(&mut self, group: &Group, whole: LargeVec<f32>, part: Option<(LargeVec<f32>, &[usize])>) {
        let errors = take(&mut self.errors);
        let (descriptor, buffers) = match part {
            None => (Descriptor::of(Collective::AllReduce), [LargeVec::default(), whole, errors]),
            Some((part, lengths)) => {
                (Descriptor::of(Collective::ReduceScatter).uneven(lengths), [whole, part, errors])
            }
        };
        self.in_flight = Some(group.compressed(self.codec).start_with_errors(descriptor, buffers));
    }

    /// Waits for the sum, and returns the whole and the part that it was started with.
    pub async fn end(&mut self) -> Result<(LargeVec<f32>, Option<LargeVec<f32>>)> {
        let (input, output);
        [input, output, self.errors] =
            self.in_flight.take().expect("a sum is started before it is awaited").await?;
        Ok(if input.is_empty() { (output, None) } else { (input, Some(output)) })
    }

    /// Notes that this share of the sum has gone into an update. It is less than one if the gradient was clipped.
    pub fn apply(&mut self, share: f32) {
        self.share = share;
    }

    /// What is owed to some elements, for a checkpoint.
    pub fn owed(&self, elements: Range<usize>) -> Option<impl Iterator<Item = f32>> {
        let share = self.share;
        Some(self.errors.get(elements)?.iter().map(move |error| share * error))
    }

    /// Takes what is owed to the whole bucket from a checkpoint.
    pub fn restore(&mut self, owed: LargeVec<f32>) {
        (self.errors, self.share) = (owed, 1.0);
    }
}

//! The memory that gradients are summed in and sent from. After the first step it allocates nothing.

use std::iter::zip;
use std::mem::{swap, take};
use std::ops::Range;

use collectix::{Group, ReduceOp, Work, bf16};

use crate::values::Float;
use crate::{Options, Result, Wire};

pub(crate) struct Bucket {
    /// In turn: this rank's weighted sum, the average, and after a gather the weights.
    pub values: Vec<f32>,
    carrier: Carrier,
}

enum Carrier {
    /// `values` itself travels, so a failure loses it.
    Lent(Trip<f32>),
    Copied(Trip<f32>),
    Rounded(Trip<bf16>),
}

impl Bucket {
    pub fn new(len: usize, options: &Options) -> Self {
        let carrier = match options.wire {
            Wire::F32 if options.survive => Carrier::Copied(Trip::default()),
            Wire::F32 => Carrier::Lent(Trip::default()),
            Wire::Bf16 => Carrier::Rounded(Trip::default()),
        };
        Self { values: vec![0.0; len], carrier }
    }

    /// Starts summing over the ranks. Given the `lengths` of their parts, each gets only its own.
    pub fn send(&mut self, group: &Group, lengths: Option<&[usize]>) {
        match &mut self.carrier {
            Carrier::Lent(trip) => {
                swap(&mut trip.whole, &mut self.values);
                trip.start(group, lengths);
            }
            Carrier::Copied(trip) => trip.load(&self.values).start(group, lengths),
            Carrier::Rounded(trip) => trip.load(&self.values).start(group, lengths),
        }
    }

    pub async fn arrive(&mut self) -> Result<()> {
        match &mut self.carrier {
            Carrier::Lent(trip) | Carrier::Copied(trip) => trip.end().await,
            Carrier::Rounded(trip) => trip.end().await,
        }
    }

    /// Of what has arrived.
    pub fn sum_of_squares(&self) -> f64 {
        match &self.carrier {
            Carrier::Lent(trip) | Carrier::Copied(trip) => sum_of_squares(trip.sums()),
            Carrier::Rounded(trip) => sum_of_squares(trip.sums()),
        }
    }

    /// Puts `factor` times what has arrived at `own`. There is no second attempt after this.
    pub fn commit(&mut self, own: Range<usize>, factor: f32) {
        match &mut self.carrier {
            Carrier::Lent(trip) | Carrier::Copied(trip) => {
                swap(&mut trip.whole, &mut self.values);
                match &trip.part {
                    Some(part) => assign(&mut self.values[own], factor, part),
                    None => self.values.iter_mut().for_each(|value| *value *= factor),
                }
            }
            Carrier::Rounded(trip) => assign(&mut self.values[own], factor, trip.sums()),
        }
    }
}

/// The buffers of a collective, and the collective while it has them.
#[derive(Default)]
struct Trip<T> {
    whole: Vec<T>,
    part: Option<Vec<T>>,
    call: Option<Call<T>>,
}

enum Call<T> {
    AllReduce(Work<Vec<T>>),
    ReduceScatter(Work<(Vec<T>, Vec<T>)>),
}

impl<T: Float> Trip<T> {
    fn load(&mut self, values: &[f32]) -> &mut Self {
        self.whole.clear();
        self.whole.extend(values.iter().map(|&value| T::round(value)));
        self
    }

    fn start(&mut self, group: &Group, lengths: Option<&[usize]>) {
        let whole = take(&mut self.whole);
        self.call = Some(match lengths {
            None => Call::AllReduce(group.all_reduce(whole, ReduceOp::Sum)),
            Some(lengths) => {
                let mut part = self.part.take().unwrap_or_default();
                part.resize(lengths[group.rank()], T::default());
                Call::ReduceScatter(group.reduce_scatter_uneven_into(whole, part, lengths, ReduceOp::Sum))
            }
        });
    }

    async fn end(&mut self) -> Result<()> {
        match self.call.take().expect("a bucket is sent before it is awaited") {
            Call::AllReduce(work) => self.whole = work.await?,
            Call::ReduceScatter(work) => {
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

/// Several sums, so that it vectorises, but in one order, so that every machine gets the same bits.
fn sum_of_squares<T: Float>(values: &[T]) -> f64 {
    const LANES: usize = 8;
    let square = |&value: &T| f64::from(value.into()) * f64::from(value.into());
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for row in rows {
        zip(&mut sums, row).for_each(|(sum, value)| *sum += square(value));
    }
    rest.iter().map(square).chain(sums).sum()
}

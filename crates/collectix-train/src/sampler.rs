//! Dividing a data set among the ranks, with no communication.

use std::ops::Range;

use collectix::Group;

use crate::Result;
use crate::error::refuse;

/// Shuffles the indices of a data set anew in each epoch, and deals them to the ranks.
///
/// Each sample comes exactly once in an epoch: none is dropped, and none is repeated as padding. The order
/// depends only on the length, the seed and the epoch. So any number of ranks see the same global batches,
/// and a job can resume at any step. It needs no memory, whatever the length.
///
/// ```
/// let groups = collectix::local(3)?;
/// let sampler = collectix_train::Sampler::new(1000, 32, 7)?;
/// let shares: Vec<_> = groups.iter().map(|group| sampler.batch(0, group).len()).collect();
/// assert_eq!((shares, sampler.steps_per_epoch()), (vec![10, 11, 11], 32));
/// # Ok::<(), collectix_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    len: usize,
    batch: usize,
    seed: u64,
}

impl Sampler {
    /// A sampler of `len` samples, of which all ranks together take `batch` in a step. Neither may be zero.
    pub fn new(len: usize, batch: usize, seed: u64) -> Result<Self> {
        if len == 0 || batch == 0 {
            refuse!("cannot draw batches of {batch} from {len} samples: neither may be zero");
        }
        Ok(Self { len, batch, seed })
    }

    /// How many steps go through the data once. The last may have a short batch.
    pub fn steps_per_epoch(&self) -> usize {
        self.len.div_ceil(self.batch)
    }

    /// This rank's share of a step's batch. Steps count from zero, and on through the epochs. Shares differ
    /// in size by at most one, and may be empty.
    pub fn batch(&self, step: usize, group: &Group) -> Vec<usize> {
        let (epoch, start) = (step / self.steps_per_epoch(), step % self.steps_per_epoch() * self.batch);
        self.deal(epoch, start..start + self.batch.min(self.len - start), group).collect()
    }

    /// This rank's share of a whole epoch, for a loader that makes its own batches.
    pub fn epoch(&self, epoch: usize, group: &Group) -> impl ExactSizeIterator<Item = usize> + Send + use<> {
        self.deal(epoch, 0..self.len, group)
    }

    /// All that decides the batches. Checkpoints store this text, so it must never change.
    pub(crate) fn describe(&self) -> String {
        format!("len={} batch={} seed={}", self.len, self.batch, self.seed)
    }

    fn deal(
        &self,
        epoch: usize,
        places: Range<usize>,
        group: &Group,
    ) -> impl ExactSizeIterator<Item = usize> + use<> {
        let bound =
            |rank| places.start + (places.len() as u128 * rank as u128 / group.size() as u128) as usize;
        let (len, key) = (self.len as u64, mix(mix(self.seed) ^ epoch as u64));
        (bound(group.rank())..bound(group.rank() + 1))
            .map(move |place| permute(place as u64, len, key) as usize)
    }
}

/// A permutation of `0..len`. A Feistel network permutes the numbers of an even count of bits, and is applied
/// again until the result is in range.
fn permute(mut index: u64, len: u64, key: u64) -> u64 {
    const ROUNDS: u64 = 8;
    // Narrower halves shuffle unevenly.
    let half = (len.ilog2() + 1).div_ceil(2).max(4);
    let mask = (1 << half) - 1;
    loop {
        let (mut high, mut low) = (index >> half, index & mask);
        for round in 0..ROUNDS {
            (high, low) = (low, high ^ (mix(key ^ (round << 32 | low)) & mask));
        }
        index = high << half | low;
        if index < len {
            return index;
        }
    }
}

/// The output function of SplitMix64. It is spelled out so that no update of a dependency can change the order.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

//! Random numbers that every rank can draw alike.

use std::env;

/// SplitMix64.
pub struct Random(u64);

impl Random {
    /// One of the streams of `TEST_SEED`.
    pub fn seeded(stream: usize) -> Self {
        let seed: u64 = env::var("TEST_SEED").map_or(1, |seed| seed.parse().expect("TEST_SEED is a number"));
        Self::new(seed, stream)
    }

    pub fn new(seed: u64, stream: usize) -> Self {
        Self(Self(Self(seed).bits() ^ stream as u64).bits())
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// Floats of such different magnitudes that their sum depends on its order.
    pub fn floats(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bits() as i32 as f32 / (1 << self.below(12)) as f32).collect()
    }
}

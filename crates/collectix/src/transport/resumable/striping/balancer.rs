//! Divides bytes among rails, so that all rails finish at about the same time. It does no I/O.
//!
//! The receiver reads in order, so a slow rail with an equal share would hold up the fast ones. Each unit therefore goes
//! to the rail that would deliver it first, judged by the rail's queue and by the rate that it has had while busy. Where the
//! system reports neither, the units go round the rails that have room.

use std::time::{Duration, Instant};

use crate::platform::SendProgress;

/// Shorter runs would cost more in system calls, and longer ones would leave rails idle in a short burst.
const UNIT: usize = 32 << 10;
/// A rate is an average over about this many seconds, or else over the last [`LEAST_BUSY_TIME`] in which the rail was busy.
const MEMORY: f64 = 0.5;
const LEAST_BUSY_TIME: f64 = 0.016;
/// A new rail is assumed to have been busy for so many seconds. That is one tick of the clock by which Linux counts.
const PRIOR_TIME: f64 = 0.004;
/// In bytes a second: the least that is assumed of a new rail, and of any rail.
const PRIOR_RATE: f64 = 64e6;
const LEAST_RATE: f64 = 1e5;
/// A rail that is too slow to be chosen gets a unit now and then, in case it has become faster. That takes at most one
/// part in so many of the time, and is done no more often than the interval.
const RETRIAL_RATIO: f64 = 50.0;
const RETRIAL_INTERVAL: Duration = Duration::from_secs(1);

/// What is known of one rail's sending.
pub(super) struct Load {
    /// The peer has the other end of the rail.
    pub is_open: bool,
    /// The kernel has taken less than it was offered.
    pub is_full: bool,
    /// The bytes that [`divide`] has given to this rail.
    pub share: usize,
    /// The last reading from the kernel, if it gives any.
    progress: Option<SendProgress>,
    /// The bytes that are on their way: those of the last reading, and those written since.
    queued: usize,
    /// Two decaying sums, whose ratio is the rate.
    delivered: f64,
    busy_seconds: f64,
    last_used: Instant,
}

impl Load {
    /// A new rail is taken to be as fast as the fastest of the `others`, so that it gets enough bytes to be measured.
    pub fn new(others: &[Self], is_open: bool, now: Instant) -> Self {
        let rate = others.iter().map(Self::rate).fold(PRIOR_RATE, f64::max);
        Self {
            is_open,
            is_full: false,
            share: 0,
            progress: None,
            queued: 0,
            delivered: rate * PRIOR_TIME,
            busy_seconds: PRIOR_TIME,
            last_used: now,
        }
    }

    /// `elapsed` is the time since the last reading.
    pub fn take_reading(&mut self, progress: Option<SendProgress>, elapsed: Duration) {
        if let Some((before, now)) = self.progress.zip(progress) {
            let busy = now.busy.saturating_sub(before.busy).as_secs_f64();
            let kept =
                (-elapsed.as_secs_f64() / MEMORY).exp().max(LEAST_BUSY_TIME / self.busy_seconds).min(1.0);
            let delivered = now.delivered.saturating_sub(before.delivered) as f64;
            (self.delivered, self.busy_seconds) =
                (kept * self.delivered + delivered, kept * self.busy_seconds + busy);
        }
        (self.progress, self.queued) = (progress, progress.map_or(0, |progress| progress.queued));
    }

    pub fn note_written(&mut self, bytes: usize, now: Instant) {
        (self.queued, self.last_used) = (self.queued + bytes, now);
    }

    fn rate(&self) -> f64 {
        (self.delivered / self.busy_seconds).max(LEAST_RATE)
    }

    /// In how many seconds the rail would have delivered `len` more bytes, if it is to be considered.
    fn finish(&self, len: usize, now: Instant) -> Option<f64> {
        // A full rail is waited for only if it is known to be the best.
        if !self.is_open || self.is_full && self.progress.is_none() {
            return None;
        }
        let idle = now - self.last_used;
        let is_due_for_retrial = self.queued + self.share == 0
            && idle >= RETRIAL_INTERVAL
            && idle.as_secs_f64() >= RETRIAL_RATIO * len as f64 / self.rate();
        Some(if is_due_for_retrial { 0.0 } else { (self.queued + self.share + len) as f64 / self.rate() })
    }
}

/// Sets each rail's share of the first of `len` bytes. The rest is left over once the best rail for it is full.
pub(super) fn divide(loads: &mut [Load], mut len: usize, now: Instant) {
    loads.iter_mut().for_each(|load| load.share = 0);
    while len > 0 {
        let unit = if len < 2 * UNIT { len } else { UNIT };
        let best = loads.iter_mut().filter_map(|load| Some((load.finish(unit, now)?, load))).min_by(
            |(one, first), (other, second)| one.total_cmp(other).then(first.last_used.cmp(&second.last_used)),
        );
        let Some((_, best)) = best.filter(|(_, load)| !load.is_full) else { return };
        best.share += unit;
        len -= unit;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rails that drain at given rates, under a sender that waits for each burst to be delivered.
    struct Model {
        loads: Vec<Load>,
        progress: Vec<SendProgress>,
        now: Instant,
    }

    impl Model {
        fn new(rails: usize) -> Self {
            let now = Instant::now();
            let loads = Vec::from_iter((0..rails).map(|_| Load::new(&[], true, now)));
            Self { loads, progress: vec![SendProgress::default(); rails], now }
        }

        /// Returns the fraction of the rails' joint rate that the later bursts had.
        fn run(&mut self, rates: &[f64], seconds: u64) -> f64 {
            const BURST: usize = 2 << 20;
            let (end, mut took) = (self.now + Duration::from_secs(seconds), Vec::new());
            while self.now < end {
                divide(&mut self.loads, BURST, self.now);
                let mut longest = Duration::ZERO;
                for ((load, progress), rate) in self.loads.iter_mut().zip(&mut self.progress).zip(rates) {
                    if load.share > 0 {
                        let busy = Duration::from_secs_f64(load.share as f64 / rate);
                        load.note_written(load.share, self.now);
                        progress.delivered += load.share as u64;
                        progress.busy += busy;
                        longest = longest.max(busy);
                    }
                }
                self.now += longest;
                for (load, &progress) in self.loads.iter_mut().zip(&self.progress) {
                    load.take_reading(Some(progress), longest);
                }
                took.push(longest.as_secs_f64());
            }
            let later = &took[took.len() / 2..];
            (later.len() * BURST) as f64 / later.iter().sum::<f64>() / rates.iter().sum::<f64>()
        }
    }

    #[test]
    fn unequal_rails_carry_nearly_the_sum_of_their_rates() {
        for rates in [&[125e6, 125e6][..], &[30e6, 90e6], &[12e6, 120e6, 60e6], &[1e9, 1e6], &[6e6; 8]] {
            let fraction = Model::new(rates.len()).run(rates, 20);
            assert!(fraction > 0.93, "{rates:?} reach {fraction}");
        }
    }

    #[test]
    fn a_rail_that_was_too_slow_to_be_used_is_used_again_once_it_is_fast() {
        let mut model = Model::new(2);
        model.run(&[100e6, 1e6], 10);
        assert!(model.run(&[100e6, 100e6], 20) > 0.93);
    }

    #[test]
    fn without_readings_the_units_go_round_the_rails_that_have_room() {
        let Model { mut loads, now, .. } = Model::new(4);
        (loads[1].is_full, loads[2].is_open) = (true, false);
        divide(&mut loads, 8 * UNIT + 5, now);
        assert_eq!(Vec::from_iter(loads.iter().map(|load| load.share)), [4 * UNIT, 0, 0, 4 * UNIT + 5]);
    }

    #[test]
    fn a_full_rail_is_waited_for_while_it_is_the_best() {
        let mut model = Model::new(2);
        model.run(&[100e6, 5e6], 1);
        model.loads[0].is_full = true;
        divide(&mut model.loads, UNIT, model.now);
        assert!(model.loads.iter().all(|load| load.share == 0));
    }
}

//! Times transfers and round trips between hosts. Every rank makes each call, and gets the same result.

use std::time::Duration;

use collectix::{Group, ReduceOp, Result};
use futures::future::{try_join, try_join_all};

const TAG: u32 = 3;
const FIRST_BYTES: usize = 64 << 10;
/// A longer transfer sends its buffer several times.
const BUFFER_BYTES: usize = 32 << 20;
/// How much a transfer may grow or shrink from one try to the next, and how often.
const GROWTH: f64 = 8.0;
const TRIES: usize = 12;
const ROUND_TRIPS: usize = 20;

/// The host that sends, and the one that receives.
pub type Flow = (usize, usize);

#[derive(Clone, Copy)]
pub struct Clock<'a> {
    pub now: &'a dyn Fn() -> Duration,
    /// How long a transfer should last.
    pub transfer_time: Duration,
}

pub struct Meter<'a> {
    pub group: &'a Group,
    pub clock: Clock<'a>,
    /// The ranks of each host.
    pub hosts: Vec<Vec<usize>>,
}

impl Meter<'_> {
    /// The bytes a second of each flow while all of them run. Each grows until it lasts long enough, which also warms
    /// its connections up.
    pub async fn rates(&self, flows: &[Flow]) -> Result<Vec<f64>> {
        let target = self.clock.transfer_time.as_secs_f64();
        let (mut lengths, mut rates) = (vec![FIRST_BYTES; flows.len()], Vec::new());
        for attempt in 0..TRIES {
            let times = self.transfer(flows, &lengths).await?;
            rates = lengths.iter().zip(&times).map(|(&bytes, time)| bytes as f64 / time).collect();
            if attempt > 0 && times.iter().all(|&time| time >= 0.7 * target) {
                break;
            }
            for (bytes, time) in lengths.iter_mut().zip(times) {
                *bytes =
                    FIRST_BYTES.max((*bytes as f64 * (target / time).clamp(1.0 / GROWTH, GROWTH)) as usize);
            }
        }
        Ok(rates)
    }

    /// The bytes a second of all the flows together. They are not simply added up, because a flow that outlasts the
    /// others gets their share too.
    ///
    /// Flows that overflow a queue may lose their last packets, and then stand still until a timer expires. So this takes
    /// the better of a short transfer, which may fit the queue, and a long one, in which that pause counts for less.
    pub async fn total_rate(&self, flows: &[Flow]) -> Result<f64> {
        let (rates, mut best) = (self.rates(flows).await?, 0.0_f64);
        for seconds in [1.0, 5.0].map(|factor| factor * self.clock.transfer_time.as_secs_f64()) {
            let lengths = Vec::from_iter(rates.iter().map(|rate| FIRST_BYTES.max((rate * seconds) as usize)));
            let longest = self.transfer(flows, &lengths).await?.into_iter().fold(0.0, f64::max);
            best = best.max(lengths.iter().sum::<usize>() as f64 / longest);
        }
        Ok(best)
    }

    /// The seconds that each flow takes for its length. As many ranks share a flow as both its hosts have, since one
    /// connection may not fill an interface.
    async fn transfer(&self, flows: &[Flow], lengths: &[usize]) -> Result<Vec<f64>> {
        let (group, mut sends, mut receives) = (self.group, Vec::new(), Vec::new());
        for (flow, (&(from, to), &bytes)) in flows.iter().zip(lengths).enumerate() {
            let pairs = self.hosts[from].iter().zip(&self.hosts[to]);
            let share = bytes.div_ceil(pairs.len());
            let count = share.div_ceil(BUFFER_BYTES);
            // Ones, so that the pages are in memory before the clock starts.
            let buffer = || vec![1_u8; share / count];
            for (&sender, &receiver) in pairs {
                if sender == group.rank() {
                    // Its content leaves only when the receiver asks, so the receiver's clock covers all of it.
                    sends.push((group.send(buffer(), receiver, TAG), receiver, count));
                } else if receiver == group.rank() {
                    receives.push((flow, buffer(), sender, count));
                }
            }
        }
        group.barrier().await?;
        let sending = sends.into_iter().map(async |(mut work, receiver, count)| {
            for _ in 1..count {
                work = group.send(work.await?, receiver, TAG);
            }
            work.await
        });
        let receiving = receives.into_iter().map(async |(flow, mut buffer, sender, count)| {
            let start = (self.clock.now)();
            for _ in 0..count {
                buffer = group.recv(buffer, sender, TAG).await?;
            }
            Ok((flow, (self.clock.now)() - start))
        });
        let mut times = vec![f64::MIN_POSITIVE; flows.len()];
        for (flow, time) in try_join(try_join_all(receiving), try_join_all(sending)).await?.0 {
            times[flow] = time.as_secs_f64();
        }
        group.all_reduce(times, ReduceOp::Max).await
    }

    /// Half the quickest round trip of each pair of hosts, in seconds. No host may be in two pairs.
    pub async fn latencies(&self, pairs: &[Flow]) -> Result<Vec<f64>> {
        let (group, mut latencies) = (self.group, vec![0.0; pairs.len()]);
        for (&(one, other), latency) in pairs.iter().zip(&mut latencies) {
            let (asker, answerer) = (self.hosts[one][0], self.hosts[other][0]);
            let mut quickest = Duration::MAX;
            for _ in 0..ROUND_TRIPS {
                if group.rank() == asker {
                    let start = (self.clock.now)();
                    try_join(group.send([0_u8], answerer, TAG), group.recv([0_u8], answerer, TAG)).await?;
                    quickest = quickest.min((self.clock.now)() - start);
                    *latency = quickest.as_secs_f64() / 2.0;
                } else if group.rank() == answerer {
                    group.send(group.recv([0_u8], asker, TAG).await?, asker, TAG).await?;
                }
            }
        }
        group.all_reduce(latencies, ReduceOp::Max).await
    }
}

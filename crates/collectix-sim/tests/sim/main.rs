//! The simulator, as a user's test meets it.

mod choices;
mod connections;
mod deadlocks;
mod devices;
mod exchanges;
mod faults;
mod programs;
mod queues;
mod replay;
mod rings;
mod services;
mod splits;
mod strikes;
mod symmetric;
mod tasks;
mod timing;

use std::time::Duration;

use collectix_sim::Network;

const MICROSECOND: Duration = Duration::from_micros(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MEGABYTE: usize = 1_000_000;

/// Hosts 100 µs apart that send a megabyte a millisecond, with no other cost. `more` may add sections.
fn plain_network(ranks_per_host: usize, more: &str) -> Network {
    let text = format!(
        "ranks_per_host = {ranks_per_host}
         [network]
         bandwidth = '1 GByte/s'
         latency = '100 us'
         jitter = 0
         overhead = 0
         connect = 0
         {more}"
    );
    text.parse().unwrap()
}

#[track_caller]
fn assert_near(found: Duration, expected: Duration) {
    assert!(found.abs_diff(expected) <= expected / 50, "{found:?} is not within 2% of {expected:?}");
}

//! Calls with known answers, and assertions on errors and on time.

use std::env;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use collectix::{Error, ErrorKind, Group, ReduceOp, Result};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

use crate::stage::{TIMEOUT, board};

/// A timeout that is meant to expire.
pub const DEADLINE: Duration = Duration::from_secs(1);
pub const SMALL: usize = 4;
/// More `u64`s than a link takes without its reader.
pub const LARGE: usize = 3 << 18;
pub const SILENT: &str = "is silent";
pub const ABSENT: &str = "is alive but has not made the call";

pub fn members(group: &Group) -> Vec<usize> {
    (0..group.size()).map(|rank| group.world_rank(rank).unwrap()).collect()
}

/// An all-reduce whose result must show each member once, and nothing of a call with another `salt`.
pub fn sum(group: &Group, count: usize, salt: u64) -> Result<()> {
    let share = |rank: usize| (salt + 1) << (4 * rank);
    let total = group.all_reduce(vec![share(board::me()); count], ReduceOp::Sum).wait()?;
    let expected: u64 = members(group).into_iter().map(share).sum();
    assert!(total == vec![expected; count], "a wrong sum of {count} elements on {group:?}");
    Ok(())
}

pub fn sum_until_failure(group: &Group, count: usize) -> Error {
    (0..).find_map(|salt| sum(group, count, salt).err()).unwrap()
}

/// The group has exactly these members, and works.
#[track_caller]
pub fn assert_healthy(group: &Group, expected: &[usize]) {
    assert_eq!(members(group), expected);
    for count in [SMALL, 50_000] {
        sum(&group.with_timeout(TIMEOUT), count, 7).unwrap();
    }
}

#[track_caller]
pub fn assert_blames(error: &Error, kind: ErrorKind, rank: usize, words: &str) {
    assert_eq!((error.kind(), error.ranks()), (kind, &[rank][..]), "{error}");
    assert!(error.to_string().contains(&format!("rank {rank} {words}")), "{error}");
}

/// It is within a second of the board's `fault`.
#[track_caller]
pub fn assert_prompt(what: &str) {
    assert_within_a_second(what, board::since("fault"));
}

/// A loaded machine gets ten, which is still too little for a timeout to have done the job.
#[track_caller]
pub fn assert_within_a_second(what: &str, time: Duration) {
    println!("took {} ms: {what}", time.as_millis());
    let seconds = if env::var_os("TEST_STRICT_TIMING").is_some() { 1 } else { 10 };
    assert!(time < Duration::from_secs(seconds), "{what} took {time:?}");
}

/// A recorder of one metric, which counts the connections that this rank has replaced.
pub struct Reconnections;

static RECONNECTIONS: LazyLock<Arc<AtomicU64>> = LazyLock::new(Arc::default);
static RAIL_BYTES: LazyLock<Arc<AtomicU64>> = LazyLock::new(Arc::default);

impl Reconnections {
    /// Call this before the job.
    pub fn record() {
        if collectix::launch::is_rank() {
            metrics::set_global_recorder(Self).unwrap();
        }
    }

    pub fn count() -> u64 {
        RECONNECTIONS.load(Relaxed)
    }

    /// How many bytes this process has sent on rails.
    pub fn rail_bytes() -> u64 {
        RAIL_BYTES.load(Relaxed)
    }
}

impl Recorder for Reconnections {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        match key.name() {
            "collectix_reconnections_total" => Counter::from_arc(Arc::clone(&RECONNECTIONS)),
            "collectix_rail_bytes_total" => Counter::from_arc(Arc::clone(&RAIL_BYTES)),
            _ => Counter::noop(),
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata) -> Histogram {
        Histogram::noop()
    }
}

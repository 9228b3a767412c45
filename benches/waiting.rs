//! Measures how two ranks wait: beside a thread that keeps a core busy, for a peer that is late, and as an idle service.
//!
//! ```sh
//! cargo run --release -p collectix-benches --bin waiting      # with COLLECTIX_SPIN=0, or COLLECTIX_TRANSPORT=tcp
//! ```

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use collectix::launch::{self, Job};
use collectix::{Group, ReduceOp, Result};
use cpu_time::ProcessTime;
use futures::FutureExt;

const BATCHES: usize = 15;
const CALLS_PER_BATCH: u32 = 2000;
const LATENESS: Duration = Duration::from_millis(3);
const LATE_CALLS: u32 = 300;
const IDLE_TIME: Duration = Duration::from_secs(20);

fn short_call(group: &Group) -> Result<()> {
    group.blocking().all_reduce(&mut [1.0_f32; 4], ReduceOp::Max)
}

/// The time of a 16-byte all-reduce in the median batch.
fn latency(group: &Group) -> Result<Duration> {
    let batch = |_| {
        let started = Instant::now();
        (0..CALLS_PER_BATCH).try_for_each(|_| short_call(group))?;
        Ok(started.elapsed() / CALLS_PER_BATCH)
    };
    let mut batches = (0..BATCHES).map(batch).collect::<Result<Vec<_>>>()?;
    batches.sort();
    Ok(batches[BATCHES / 2])
}

/// The same while rank 0 has a thread that never rests, as a data loader may.
fn latency_beside_busy_thread(group: &Group) -> Result<Duration> {
    let is_done = AtomicBool::new(group.rank() > 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                std::hint::spin_loop()
            }
        });
        thread::sleep(Duration::from_millis(200));
        let time = latency(group);
        is_done.store(true, Relaxed);
        time
    })
}

/// The processor time of a call for which rank 1 is late.
fn cost_of_waiting(group: &Group) -> Result<Duration> {
    let started = ProcessTime::now();
    for _ in 0..LATE_CALLS {
        thread::sleep(LATENESS * group.rank() as u32);
        short_call(group)?;
    }
    Ok(started.elapsed() / LATE_CALLS)
}

/// The share of a core that a rank uses from the moment at which it begins to wait in an inbox and for a failure.
fn idle_share(group: &Group) -> f64 {
    let (started, mut inbox, mut failed) = (ProcessTime::now(), group.inbox::<u8>(0), group.failed());
    assert!(inbox.recv().now_or_never().is_none() && (&mut failed).now_or_never().is_none());
    thread::sleep(IDLE_TIME);
    started.elapsed().as_secs_f64() / IDLE_TIME.as_secs_f64()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if !launch::is_rank() {
        return Ok(Job::this_program(2).prefix_output(false).run()?);
    }
    let group = collectix::init().wait()?;
    let (alone, crowded) = (latency(&group)?, latency_beside_busy_thread(&group)?);
    let (cost, idle_percent) = (cost_of_waiting(&group)?, 100.0 * idle_share(&group));
    group.barrier().wait()?;
    if group.rank() == 0 {
        println!("a 16-byte all-reduce takes {alone:.1?}, and {crowded:.1?} beside a busy thread");
        println!("waiting {LATENESS:?} for a peer takes {cost:.0?} of processor time");
        println!("an idle service takes {idle_percent:.2}% of a core");
    }
    Ok(())
}

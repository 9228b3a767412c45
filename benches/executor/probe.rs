//! The timer, and the measuring of one call beside it.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix::{Group, ReduceOp};
use cpu_time::ThreadTime;
use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;

use crate::Outcome;

const GAP_TARGET_MS: f64 = 3.0;
const SHARE_TARGET: f64 = 0.1;
/// From this size on, a call runs alone and its share is judged.
const LONG_BYTES: usize = 16 << 20;
const LOOP_SECONDS: f64 = 0.1;

/// The thread's processor time at the last tick, and the longest gap between two.
#[derive(Default)]
struct Gaps {
    last_tick: Duration,
    longest: Duration,
}

impl Gaps {
    fn tick(&mut self) {
        let now = ThreadTime::now().as_duration();
        self.longest = self.longest.max(now - std::mem::replace(&mut self.last_tick, now));
    }
}

pub struct Probe {
    pub group: Group,
    /// The size of the calls that are being measured.
    pub bytes: usize,
    only: String,
    gaps: Arc<Mutex<Gaps>>,
    worst_gap_ms: f64,
    worst_share: f64,
}

impl Probe {
    /// Starts the timer, and measures joining the group beside it.
    pub async fn start(only: String) -> Outcome<Self> {
        let gaps = Arc::new(Mutex::new(Gaps::default()));
        let timer = Arc::clone(&gaps);
        tokio::spawn(async move {
            let mut interval = tokio::time::interval(Duration::from_millis(1));
            interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
            loop {
                interval.tick().await;
                timer.lock().tick();
            }
        });
        let (group, figures) = watch(&gaps, async { collectix::init().await }).await;
        let mut probe = Self { group: group?, bytes: 0, only, gaps, worst_gap_ms: 0.0, worst_share: 0.0 };
        probe.print(format_args!("{:<34}{:>11}{:>9}{:>8}{:>8}", "call", "bytes", "calls", "gap ms", "share"));
        probe.report("init", 1, figures).await?;
        Ok(probe)
    }

    /// Measures `call` on what `prepare` makes. For a long call, preparing and dropping the result are not measured.
    pub async fn measure<A, R, F: Future<Output = collectix::Result<R>>>(
        &mut self,
        name: &str,
        mut prepare: impl FnMut() -> A,
        mut call: impl FnMut(A) -> F,
    ) -> Outcome {
        if !self.wants(name) {
            return Ok(());
        }
        if self.is_long() {
            let arguments = prepare();
            return self.measure_once(name, async { call(arguments).await }).await.map(drop);
        }
        let mut calls = 2;
        // The second trial is long enough that a rank's late start does not spoil its estimate.
        for seconds in [LOOP_SECONDS / 10.0, LOOP_SECONDS] {
            self.group.barrier().await?;
            let started = Instant::now();
            for _ in 0..calls {
                call(prepare()).await?;
            }
            let estimate = seconds * calls as f64 / started.elapsed().as_secs_f64();
            [calls] = self.group.all_reduce([estimate as usize + 1], ReduceOp::Min).await?;
        }
        let repeat = async {
            for _ in 0..calls {
                call(prepare()).await?;
            }
            Ok::<_, collectix::Error>(())
        };
        let (result, figures) = watch(&self.gaps, repeat).await;
        result?;
        self.report(name, calls, figures).await
    }

    /// Measures something that runs once, and returns its result.
    pub async fn measure_once<R, E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        &mut self,
        name: &str,
        call: impl Future<Output = Result<R, E>>,
    ) -> Outcome<R> {
        self.group.barrier().await?;
        let (result, figures) = watch(&self.gaps, call).await;
        let result = result.map_err(Into::into)?;
        if self.wants(name) {
            self.report(name, 1, figures).await?;
        }
        Ok(result)
    }

    pub fn is_long(&self) -> bool {
        self.bytes >= LONG_BYTES
    }

    pub async fn conclude(self) -> Outcome<ExitCode> {
        let (gap, share) = (self.worst_gap_ms, 100.0 * self.worst_share);
        self.print(format_args!(
            "worst gap {gap:.2} ms (target {GAP_TARGET_MS}), worst share {share:.1}% (target {})",
            100.0 * SHARE_TARGET
        ));
        self.group.barrier().await?;
        Ok(ExitCode::from(u8::from(self.worst_gap_ms > GAP_TARGET_MS || self.worst_share >= SHARE_TARGET)))
    }

    fn wants(&self, name: &str) -> bool {
        name.contains(&self.only)
    }

    async fn report(&mut self, name: &str, calls: usize, Figures { gap, used, elapsed }: Figures) -> Outcome {
        // A rank that has nothing to move returns at once, so its share is taken of the slowest rank's duration.
        let worst =
            self.group.all_reduce([gap, used, elapsed].map(|time| time.as_secs_f64()), ReduceOp::Max).await?;
        let (gap_ms, share) = (worst[0] * 1e3, worst[1] / worst[2]);
        self.worst_gap_ms = self.worst_gap_ms.max(gap_ms);
        let is_judged = self.is_long() && !name.ends_with('*');
        let shown = if self.is_long() { format!("{:.1}%", 100.0 * share) } else { String::new() };
        if is_judged {
            self.worst_share = self.worst_share.max(share);
        }
        let verdict =
            if gap_ms > GAP_TARGET_MS || is_judged && share >= SHARE_TARGET { "  MISSED" } else { "" };
        self.print(format_args!("{name:<34}{:>11}{calls:>9}{gap_ms:>8.2}{shown:>8}{verdict}", self.bytes));
        Ok(())
    }

    fn print(&self, line: std::fmt::Arguments) {
        if self.group.rank() == 0 {
            println!("{line}");
        }
    }
}

struct Figures {
    gap: Duration,
    /// The thread's processor time.
    used: Duration,
    elapsed: Duration,
}

async fn watch<R>(gaps: &Mutex<Gaps>, work: impl Future<Output = R>) -> (R, Figures) {
    let (started, used_before) = (Instant::now(), ThreadTime::now().as_duration());
    *gaps.lock() = Gaps { last_tick: used_before, longest: Duration::ZERO };
    let result = work.await;
    let mut gaps = gaps.lock();
    gaps.tick();
    (result, Figures { gap: gaps.longest, used: gaps.last_tick - used_before, elapsed: started.elapsed() })
}

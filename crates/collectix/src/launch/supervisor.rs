//! Runs a job: starts the ranks, and decides when and how firmly to stop them.

use std::future;
use std::time::Duration;

use tokio::sync::{broadcast, mpsc};
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::Job;
use super::blame::FirstFailure;
use super::failure::{Aftermath, Cause, Failure};
use super::output::Output;
use super::port::Port;
use super::rank::RankProcess;
use super::records::Records;
use crate::platform::affinity;
use crate::platform::process::{Interrupts, ProcessSpawner, Signal};

/// How long the peers of a failed rank have to report the loss and exit by themselves.
const EXIT_WINDOW: Duration = Duration::from_secs(1);
/// How long a rank has between being asked to stop and being killed.
const GRACE: Duration = Duration::from_secs(5);

pub(super) async fn run(job: &Job, records: &mut Records) -> Result<(), Failure> {
    let (master, _reserved) = match &job.nodes {
        Some(nodes) => (nodes.check(job.ranks).map_err(Cause::Nodes)?, None),
        None => {
            let port = Port::reserve().map_err(Cause::Setup)?;
            ((port.address.ip().to_string(), port.address.port()), Some(port))
        }
    };
    let (output, mut output_errors) = Output::start().map_err(Cause::Setup)?;
    let (failures, failed) = mpsc::unbounded_channel();
    let mut supervisor = Supervisor {
        job,
        interrupts: Interrupts::catch().map_err(Cause::Setup)?,
        ranks: JoinSet::new(),
        signals: broadcast::Sender::new(16),
        next_signal: None,
        interrupted: false,
        has_rank_failed: false,
        records: Some(records),
        blame: FirstFailure::default(),
    };

    if let Err(cause) = supervisor.start(&master, output, failures).await {
        supervisor.record(cause);
        supervisor.send(Signal::KILL);
    }
    supervisor.watch(failed).await;
    supervisor.flush().await;

    // Lost output comes first: it is why the ranks found their pipes closed.
    let outcome = match output_errors.try_recv() {
        Ok(error) => Err(Cause::Output(error)),
        Err(_) => supervisor.blame.into_result(),
    };
    outcome.map_err(|cause| {
        Failure(cause, Aftermath { records: Vec::new(), is_orderly: !supervisor.has_rank_failed })
    })
}

struct Supervisor<'a> {
    job: &'a Job,
    interrupts: Interrupts,
    ranks: JoinSet<()>,
    signals: broadcast::Sender<Signal>,
    /// What the ranks will be sent, and when, unless they end first.
    next_signal: Option<(Signal, Instant)>,
    interrupted: bool,
    has_rank_failed: bool,
    /// Taken when the records are collected, which is done only before the first signal.
    records: Option<&'a mut Records>,
    blame: FirstFailure,
}

impl Supervisor<'_> {
    async fn start(
        &mut self,
        master: &(String, u16),
        output: Output,
        failures: mpsc::UnboundedSender<Cause>,
    ) -> Result<(), Cause> {
        let program = self.job.program().map_err(Cause::Setup)?;
        let spawner = ProcessSpawner::new().map_err(Cause::Setup)?;
        let processors = self.job.pin.then(affinity::allowed_processors).transpose().map_err(Cause::Setup)?;
        for (local_rank, rank) in self.job.own_ranks().enumerate() {
            let command = self.job.command(&program, rank, master);
            let tree = match &processors {
                Some(all) => {
                    affinity::confining_to(share(all, local_rank, self.job.ranks), || spawner.spawn(command))
                }
                None => spawner.spawn(command),
            };
            let tree = tree.map_err(|error| Cause::Start { rank, program: program.clone(), error })?;
            let prefix = if self.job.prefix_output { format!("[rank {rank}] ") } else { String::new() };
            let rank =
                RankProcess { rank, tree, signals: self.signals.subscribe(), failures: failures.clone() };
            self.ranks.spawn(rank.supervise(output.clone(), prefix));
            // Lets the ranks that are already running report their output and their exits.
            task::yield_now().await;
        }
        Ok(())
    }

    /// Returns when every rank's processes are gone.
    async fn watch(&mut self, mut failed: mpsc::UnboundedReceiver<Cause>) {
        loop {
            tokio::select! {
                biased;
                signal = self.interrupts.next() => {
                    self.collect_records().await;
                    self.interrupt(signal);
                }
                failure = failed.recv() => match failure {
                    Some(cause) => self.fail(cause),
                    None => return,
                },
                signal = when_due(self.next_signal) => {
                    self.collect_records().await;
                    self.send(signal);
                }
            }
        }
    }

    async fn collect_records(&mut self) {
        if let Some(records) = self.records.take() {
            records.collect().await;
        }
    }

    /// Waits for the last output to be written. A stalled reader cannot hold up an interrupted job.
    async fn flush(&mut self) {
        tokio::select! {
            () = async { while self.ranks.join_next().await.is_some() {} } => {}
            signal = self.interrupts.next() => self.interrupt(signal),
            () = sleep(EXIT_WINDOW), if self.interrupted => {}
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.has_rank_failed = true;
        self.record(cause);
        if !self.job.keep_going {
            self.next_signal.get_or_insert((Signal::TERMINATE, Instant::now() + EXIT_WINDOW));
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        let insists = self.interrupted && signal == Signal::INTERRUPT;
        self.interrupted = true;
        self.record(Cause::Interrupted(signal));
        self.send(if insists { Signal::KILL } else { signal });
    }

    fn record(&mut self, cause: Cause) {
        // After an interruption, the launcher itself is why a rank fails.
        if !self.interrupted || matches!(cause, Cause::Interrupted(_)) {
            self.blame.record(cause, std::time::Instant::now());
        }
    }

    /// Signals every rank that is left, and starts the grace period unless it is already running.
    fn send(&mut self, signal: Signal) {
        let _ = self.signals.send(signal);
        self.next_signal = match self.next_signal {
            _ if signal == Signal::KILL => None,
            kill @ Some((Signal::KILL, _)) => kill,
            _ => Some((Signal::KILL, Instant::now() + GRACE)),
        };
    }
}

async fn when_due(next: Option<(Signal, Instant)>) -> Signal {
    let Some((signal, due)) = next else { return future::pending().await };
    sleep_until(due).await;
    signal
}

/// One rank's processors. It has at least one.
fn share(processors: &[usize], rank: usize, ranks: usize) -> &[usize] {
    let [start, end] = [rank, rank + 1].map(|rank| rank * processors.len() / ranks);
    &processors[start..end.max(start + 1)]
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn processors_are_shared_out_evenly_and_in_order() {
        let shares = |ranks| Vec::from_iter((0..ranks).map(|rank| share(&[0, 4, 1, 5], rank, ranks)));
        assert_eq!(shares(2), [[0, 4], [1, 5]]);
        assert_eq!(shares(3), [&[0][..], &[4], &[1, 5]]);
        assert_eq!(shares(6), [[0], [0], [4], [1], [1], [5]]);
    }
}

//! Runs a job: starts and replaces the ranks, and decides when and how firmly to stop them.

use std::collections::HashMap;
use std::future;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, broadcast, mpsc};
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::Job;
use super::blame::FirstFailure;
use super::failure::{Aftermath, Cause, Failure};
use super::output::Output;
use super::rank::{Event, RankProcess};
use super::records::Records;
use super::restarts::{Response, Restarts};
use super::starter::Starter;
use crate::platform::process::{Interrupts, Signal};

/// How long the peers of a failed rank have to report the loss and exit by themselves.
const EXIT_WINDOW: Duration = Duration::from_secs(1);
/// How long a rank has between being asked to stop and being killed.
const GRACE: Duration = Duration::from_secs(5);
/// How often a launcher that replaces ranks looks for those that hang.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(job: &Job, records: &mut Records) -> Result<(), Failure> {
    let (output, mut output_errors) = Output::start().map_err(Cause::Setup)?;
    let (mut interrupts, mut restarts_used) = (Interrupts::catch().map_err(Cause::Setup)?, 0);
    loop {
        let restarts = job.max_restarts.map(|limit| Restarts::new(job, limit, restarts_used));
        let (events, received) = mpsc::unbounded_channel();
        let mut supervisor = Supervisor {
            job,
            starter: Starter::new(job)?,
            output: output.clone(),
            interrupts: &mut interrupts,
            events,
            ranks: JoinSet::new(),
            running: HashMap::new(),
            restarts: restarts.transpose().map_err(Cause::Setup)?,
            signals: broadcast::Sender::new(16),
            next_signal: None,
            is_stopping: false,
            interrupted: false,
            aftermath: Aftermath { is_orderly: true, ..Aftermath::default() },
            records: Some(records),
            blame: FirstFailure::default(),
        };
        supervisor.start_all().await;
        supervisor.watch(received).await;
        supervisor.flush().await;

        let Supervisor { restarts, interrupted, mut blame, aftermath, .. } = supervisor;
        let next_run = restarts.as_ref().and_then(Restarts::next_run).filter(|_| !interrupted);
        for (cause, seen) in restarts.into_iter().flat_map(Restarts::into_failures).filter(|_| !interrupted) {
            blame.record(cause, seen);
        }
        // Lost output comes first: it is why the ranks found their pipes closed.
        let outcome = output_errors.try_recv().map_or(blame.into_result(), |error| Err(Cause::Output(error)));
        match (outcome, next_run.zip(job.max_restarts)) {
            (Err(cause @ Cause::Ended { .. }), Some((number, limit))) => {
                let text = format!(
                    "{cause}, and no rank is left: starting the job again (restart {number} of {limit})"
                );
                output.clone().tell(text).await;
                restarts_used = number;
            }
            (outcome, _) => return outcome.map_err(|cause| Failure(cause, aftermath)),
        }
    }
}

/// One run of a job, from its start until its last process has gone.
struct Supervisor<'a> {
    job: &'a Job,
    starter: Starter<'a>,
    output: Output,
    interrupts: &'a mut Interrupts,
    events: mpsc::UnboundedSender<Event>,
    ranks: JoinSet<()>,
    /// The processes that are not gone yet, by serial number.
    running: HashMap<usize, Running>,
    /// Present if failed ranks are replaced.
    restarts: Option<Restarts>,
    signals: broadcast::Sender<Signal>,
    /// What the ranks will be sent, and when, unless they end first.
    next_signal: Option<(Signal, Instant)>,
    /// A signal has been sent, or is due.
    is_stopping: bool,
    interrupted: bool,
    aftermath: Aftermath,
    /// Taken when the records are collected, which is done only before the first signal.
    records: Option<&'a mut Records>,
    blame: FirstFailure,
}

struct Running {
    rank: usize,
    has_exited: bool,
    kill: Arc<Notify>,
    /// Since when the job has been seen to go on without it.
    left_out_since: Option<Instant>,
    /// The number of the restart that follows once the process has let go of its ports and its devices.
    restart: Option<usize>,
}

impl Supervisor<'_> {
    async fn start_all(&mut self) {
        for rank in self.job.own_ranks() {
            if !self.is_stopping {
                self.start(rank, None);
                // Lets the ranks that are already running report their output and their exits.
                task::yield_now().await;
            }
        }
    }

    /// Starts a rank's first process, or the one of this restart. If that fails, it kills the job.
    fn start(&mut self, rank: usize, restart: Option<usize>) {
        let store = self.restarts.as_mut().map(|restarts| restarts.add(rank, restart.is_some()));
        let tree = match self.starter.start(rank, store) {
            Ok(tree) => tree,
            Err(cause) => {
                self.record(cause);
                return self.send(Signal::KILL);
            }
        };
        let prefix = match restart {
            _ if !self.job.prefix_output => String::new(),
            Some(number) => format!("[rank {rank}, restart {number}] "),
            None => format!("[rank {rank}] "),
        };
        let serial = store.map_or(rank, |store| store.serial);
        let kill = Arc::new(Notify::new());
        let running =
            Running { rank, has_exited: false, kill: Arc::clone(&kill), left_out_since: None, restart: None };
        self.running.insert(serial, running);
        let process = RankProcess {
            serial,
            rank,
            tree,
            signals: self.signals.subscribe(),
            kill,
            events: self.events.clone(),
        };
        while self.ranks.try_join_next().is_some() {}
        self.ranks.spawn(process.supervise(self.output.clone(), prefix));
    }

    /// Returns when every rank's processes are gone.
    async fn watch(&mut self, mut events: mpsc::UnboundedReceiver<Event>) {
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        while !self.running.is_empty() {
            tokio::select! {
                biased;
                signal = self.interrupts.next() => {
                    self.collect_records().await;
                    self.interrupt(signal);
                }
                Some(event) = events.recv() => match event {
                    Event::Exited(serial, outcome) => self.take_exit(serial, outcome),
                    Event::Gone(serial) => self.replace(serial),
                },
                signal = when_due(self.next_signal) => {
                    let has_survivors = self.running.values().any(|process| !process.has_exited);
                    self.aftermath.has_stopped_survivors |= has_survivors && signal == Signal::TERMINATE;
                    self.collect_records().await;
                    self.send(signal);
                }
                () = sleep_until(next_check), if self.restarts.is_some() && !self.is_stopping => {
                    self.kill_left_out();
                    self.stop_if_stranded().await;
                    next_check = Instant::now() + CHECK_INTERVAL;
                }
            }
        }
    }

    /// Kills the processes that have neither exited nor joined again since the job went on without them.
    fn kill_left_out(&mut self) {
        let (left_out, mut killed) =
            (self.restarts.as_ref().map(Restarts::left_out).unwrap_or_default(), Vec::new());
        for (serial, process) in &mut self.running {
            let since = process.left_out_since.unwrap_or_else(Instant::now);
            process.left_out_since = left_out.contains(serial).then_some(since);
            if process.left_out_since.take_if(|since| since.elapsed() >= GRACE).is_some() {
                process.kill.notify_one();
                killed.push(process.rank);
            }
        }
        for rank in killed {
            self.tell(format!(
                "the others have gone on without rank {rank}, which has not exited: killing it"
            ));
        }
    }

    /// Stops a job that has failed and has only stopped ranks left, which would never exit.
    async fn stop_if_stranded(&mut self) {
        if self.restarts.as_ref().is_some_and(Restarts::is_stranded)
            && self.running.values().all(|process| process.restart.is_none())
            && let Some(records) = &self.records
            && records.are_all_ranks_stopped().await
        {
            self.tell("the ranks that are left do not answer: stopping them".to_owned());
            self.send(Signal::TERMINATE);
        }
    }

    fn take_exit(&mut self, serial: usize, outcome: Result<(), Cause>) {
        self.running.entry(serial).and_modify(|process| process.has_exited = true);
        self.aftermath.is_orderly &= outcome.is_ok();
        match (outcome, &mut self.restarts) {
            (Ok(()), None) => {}
            (Ok(()), Some(restarts)) => restarts.note_success(serial),
            (Err(cause), None) => {
                self.record(cause);
                self.stop_soon();
            }
            (Err(cause), Some(restarts)) => {
                let planned = self.running.values().filter(|process| process.restart.is_some()).count();
                let (what, limit) = (cause.to_string(), self.job.max_restarts.unwrap_or(0));
                match restarts.note_failure(serial, cause, planned) {
                    _ if self.is_stopping => {}
                    Response::Replace(number) => {
                        self.running.entry(serial).and_modify(|process| process.restart = Some(number));
                        self.tell(format!("{what}: starting a replacement (restart {number} of {limit})"));
                    }
                    Response::Ignore => self.tell(format!("{what}, and is not replaced")),
                    Response::GiveUp { has_restarts } => {
                        if !has_restarts {
                            self.tell(format!("{what}, and no restart is left"));
                        }
                        self.stop_soon();
                    }
                }
            }
        }
        let is_waiting = self.running.values().any(|process| !process.has_exited);
        if is_waiting && self.restarts.as_ref().is_some_and(Restarts::is_over) && !self.interrupted {
            self.send(Signal::TERMINATE);
        }
    }

    fn replace(&mut self, serial: usize) {
        if let Some(Running { rank, restart: restart @ Some(_), .. }) = self.running.remove(&serial)
            && !self.is_stopping
            && self.restarts.as_ref().is_some_and(Restarts::can_be_joined)
        {
            self.start(rank, restart);
        }
    }

    fn tell(&mut self, text: String) {
        self.ranks.spawn(self.output.clone().tell(text));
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

    /// Gives the other ranks a moment to end by themselves after a failure, unless the job keeps going.
    fn stop_soon(&mut self) {
        if !self.job.keep_going {
            self.is_stopping = true;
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
        self.is_stopping = true;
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

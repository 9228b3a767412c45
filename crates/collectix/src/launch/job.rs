//! What to start, and in which environment.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::process::Stdio;
use std::{env, fmt, panic, thread};

use tokio::process::Command;
use tokio::runtime;

use super::failure::{Aftermath, Cause, Failure};
use super::nodes::Nodes;
use super::records::Records;
use super::supervisor;
use crate::bootstrap::settings::LAUNCH_VARIABLE;
use crate::platform::environment::switch;
use crate::secret;

const TOKEN: &str = "COLLECTIX_TOKEN";

/// A program to run as several ranks on this machine.
///
/// Each rank finds `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE`, `MASTER_ADDR` and
/// `MASTER_PORT` in its environment, and a fresh `COLLECTIX_TOKEN` unless that is set. Its output reaches ours in whole lines, each behind a prefix such as
/// `[rank 2] `. Rank 0 inherits standard input, unless that is a terminal.
///
/// ```no_run
/// use collectix::launch::Job;
///
/// Job::new(8, "python").args(["train.py", "--epochs", "3"]).env("OMP_NUM_THREADS", "1").run()?;
/// # Ok::<(), collectix::launch::Failure>(())
/// ```
#[derive(Clone)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(super) ranks: usize,
    pub(super) prefix_output: bool,
    pub(super) keep_going: bool,
    pub(super) max_restarts: Option<usize>,
    pub(super) pin: bool,
    pub(super) nodes: Option<Nodes>,
    /// `None` stands for the current executable.
    program: Option<OsString>,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
}

impl Job {
    /// A job of `ranks` copies of `program`, which is looked up as [`std::process::Command`] does.
    pub fn new(ranks: usize, program: impl Into<OsString>) -> Self {
        Self::with_program(ranks, Some(program.into()))
    }

    /// A job of `ranks` copies of the running program, with the arguments that it was given.
    ///
    /// The copies must ask [`is_rank`](super::is_rank), or each would start a job of its own.
    pub fn this_program(ranks: usize) -> Self {
        Self::with_program(ranks, None).args(env::args_os().skip(1))
    }

    fn with_program(ranks: usize, program: Option<OsString>) -> Self {
        Self {
            ranks,
            prefix_output: true,
            keep_going: false,
            max_restarts: None,
            pin: false,
            nodes: None,
            program,
            args: Vec::new(),
            env: Vec::new(),
        }
    }

    /// Appends arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for every rank. Those that the launcher sets itself cannot be overridden.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Whether each line of output starts with its rank. On by default; lines stay whole either way.
    pub fn prefix_output(mut self, prefix: bool) -> Self {
        self.prefix_output = prefix;
        self
    }

    /// Whether the other ranks go on when one fails. Off by default; the failure is reported either way.
    pub fn keep_going(mut self, keep_going: bool) -> Self {
        self.keep_going = keep_going;
        self
    }

    /// Replaces a rank that fails, up to `count` times in all, while the others go on. In the replacement,
    /// [`init`](crate::init) joins the running job, whose members must call [`grow`](crate::Group::grow).
    ///
    /// The job succeeds if its members have gone on without each rank that failed, and the rest exit with status 0. If all
    /// the members were this launcher's and have failed, the job starts again from the beginning, which counts as one
    /// restart. A rank that still runs five seconds after the others have left it out is killed, and then replaced. A
    /// failure that finds no restart left stops the job, unless it [keeps going](Self::keep_going).
    pub fn max_restarts(mut self, count: usize) -> Self {
        self.max_restarts = Some(count);
        self
    }

    /// Whether each rank is confined to an equal share of the processors that this process may use. Off by default.
    ///
    /// The hardware threads of a core stay together. With more ranks than processors, neighbouring ranks share one. The job
    /// fails on systems other than Linux and Windows.
    pub fn pin(mut self, pin: bool) -> Self {
        self.pin = pin;
        self
    }

    /// Makes these ranks one host's share of a job on `count` hosts, each of which runs as many. This host is number
    /// `node_rank`, and host 0 has the first ranks. `master` is an address of host 0 and a free port there, as `HOST:PORT`.
    ///
    /// The hosts cannot share a fresh token, so set `COLLECTIX_TOKEN` to the same secret on all of them.
    pub fn nodes(mut self, count: usize, node_rank: usize, master: impl Into<String>) -> Self {
        self.nodes = Some(Nodes { count, own: node_rank, master: master.into() });
        self
    }

    /// Starts the ranks, and blocks until all have ended. It needs no async runtime, and works inside one.
    ///
    /// When a rank fails, the others have a second to end by themselves. They are then sent `SIGTERM`, and
    /// five seconds later `SIGKILL`.
    ///
    /// Until this returns, `SIGINT`, `SIGTERM` and `SIGHUP` go to the ranks instead of to this program's
    /// own handlers. `SIGKILL` follows after five seconds, or at a second Ctrl-C. Before the first signal
    /// is sent, the flight record of each running rank is written, which takes up to 1.5 s if a rank is stopped.
    ///
    /// A rank's descendants end with it, and all ranks end with this process however it dies. Only a
    /// descendant that leaves its process group, as a daemon does, is let go. On Windows none is, and
    /// ranks are killed where Unix would send `SIGTERM`.
    ///
    /// # Errors
    ///
    /// Whichever came first: a rank that failed or could not start, or an interruption.
    pub fn run(&self) -> Result<(), Failure> {
        if self.ranks == 0 {
            return Err(Cause::NoRanks.into());
        }
        // A thread of its own, because the caller's may already be driving a runtime.
        thread::scope(|scope| {
            let launcher = thread::Builder::new().name("collectix-launch".into());
            let launcher = launcher.spawn_scoped(scope, || self.run_here()).map_err(Cause::Setup)?;
            launcher.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    fn run_here(&self) -> Result<(), Failure> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().map_err(Cause::Setup)?;
        let nonce = || secret::nonce().map(hex::encode).map_err(Cause::Setup);
        let (mut job, launch) = (self.clone(), nonce()?[..8].to_owned());
        job.env.push((LAUNCH_VARIABLE.into(), launch.clone().into()));
        if self.variable(TOKEN).is_none() && self.nodes.as_ref().is_none_or(|nodes| nodes.count == 1) {
            // First, so that one given to `env` replaces it.
            job.env.insert(0, (TOKEN.into(), nonce()?.into()));
        }
        let mut records = Records::new(launch, self.variable("COLLECTIX_DUMP_DIR").map(Into::into));
        let outcome = runtime.block_on(supervisor::run(&job, &mut records));
        // Where pipes are read on blocking threads, a daemon may keep one of those forever.
        runtime.shutdown_background();
        outcome.map_err(|Failure(cause, aftermath)| {
            Failure(cause, Aftermath { records: records.find(), ..aftermath })
        })
    }

    /// Whether the ranks are to join a job that is already running.
    pub(super) fn joins_running(&self) -> bool {
        self.variable("COLLECTIX_JOIN_RUNNING").and_then(|value| switch(&value)) == Some(true)
    }

    /// The master of the running job that the ranks are to join, if the user has named one.
    pub(super) fn master_to_join(&self) -> Option<(String, u16)> {
        let port = self.variable("MASTER_PORT").filter(|_| self.joins_running())?.parse().ok()?;
        Some((self.variable("MASTER_ADDR")?, port))
    }

    /// The value that a variable has for the ranks.
    fn variable(&self, name: &str) -> Option<String> {
        let set = self.env.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.clone());
        let value = set.or_else(|| env::var_os(name))?.to_string_lossy().trim().to_owned();
        Some(value).filter(|value| !value.is_empty())
    }

    /// The ranks that run on this host.
    pub(super) fn own_ranks(&self) -> Range<usize> {
        self.nodes.as_ref().map_or(0..self.ranks, |nodes| nodes.own_ranks(self.ranks))
    }

    pub(super) fn program(&self) -> io::Result<OsString> {
        self.program.clone().map_or_else(|| env::current_exe().map(Into::into), Ok)
    }

    pub(super) fn command(&self, program: &OsStr, rank: usize, (host, port): &(String, u16)) -> Command {
        // Ranks run in the background, where reading the terminal would suspend them.
        let reads_input = rank == 0 && !io::stdin().is_terminal();
        let mut command = Command::new(program);
        command
            .args(&self.args)
            .envs(self.env.iter().cloned())
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", (rank - self.own_ranks().start).to_string())
            .env("WORLD_SIZE", (self.ranks * self.nodes.as_ref().map_or(1, |nodes| nodes.count)).to_string())
            .env("LOCAL_WORLD_SIZE", self.ranks.to_string())
            .env("MASTER_ADDR", host)
            .env("MASTER_PORT", port.to_string())
            // Inherited from torchrun, it would claim that an agent already serves the master port.
            .env_remove("TORCHELASTIC_USE_AGENT_STORE")
            .stdin(if reads_input { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}

/// Leaves out the environment, which may hold a token.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, program, args, .. } = self;
        f.debug_struct("Job")
            .field("ranks", ranks)
            .field("program", program)
            .field("args", args)
            .finish_non_exhaustive()
    }
}

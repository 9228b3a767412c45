//! Decides which failed ranks are replaced, and whether the job has recovered from each failure.
//!
//! An exit status does not show that. A rank may fail after the last step, and the others then finish without ever having
//! noticed. So a failure is forgiven only if some rank has reported a later group that lacks the one that failed.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use super::Job;
use super::failure::Cause;
use crate::bootstrap::NOTICE_KEY;
use crate::bootstrap::launcher_store::{LauncherStore, Membership};
use crate::net::LOOPBACK;
use crate::store::{Store, TcpStore};

pub(super) struct Restarts {
    store: TcpStore,
    limit: usize,
    /// How many restarts the earlier runs of the job have used.
    used_before: usize,
    /// The job has started on several launchers.
    has_other_nodes: bool,
    /// The job has started without this launcher, whose first processes are newcomers too.
    joins_running: bool,
    /// By serial.
    processes: Vec<Process>,
}

struct Process {
    rank: usize,
    is_replacement: bool,
    state: State,
}

enum State {
    Running,
    Succeeded,
    Failed(Cause, Instant),
}

/// What the launcher does about a process that has failed.
pub(super) enum Response {
    /// This is the restart of that number.
    Replace(usize),
    /// The job does not need the process.
    Ignore,
    /// The launcher treats the failure as if it did not replace ranks.
    GiveUp { has_restarts: bool },
}

impl Restarts {
    pub fn new(job: &Job, limit: usize, used_before: usize) -> io::Result<Self> {
        let store = TcpStore::host((LOOPBACK, 0).into())?;
        let (has_other_nodes, joins_running) =
            (job.nodes.as_ref().is_some_and(|nodes| nodes.count > 1), job.joins_running());
        Ok(Self { store, limit, used_before, has_other_nodes, joins_running, processes: Vec::new() })
    }

    /// Notes a process that is about to start, and returns what it must be told.
    pub fn add(&mut self, rank: usize, is_replacement: bool) -> LauncherStore {
        self.processes.push(Process { rank, is_replacement, state: State::Running });
        LauncherStore { serial: self.processes.len() - 1, is_replacement, address: self.store.address() }
    }

    pub fn note_success(&mut self, serial: usize) {
        self.processes[serial].state = State::Succeeded;
    }

    /// `planned` is the number of replacements that have been decided on and have yet to start.
    pub fn note_failure(&mut self, serial: usize, cause: Cause, planned: usize) -> Response {
        let was_signalled = cause.is_signal();
        self.processes[serial].state = State::Failed(cause, Instant::now());
        let reports = self.reports();
        // A replacement that gives up by itself has found that it cannot join, and another would fare no better.
        let is_in_vain = !reports.has_joined(serial) && !was_signalled;
        let number =
            self.used_before + self.processes.iter().filter(|it| it.is_replacement).count() + planned + 1;
        let has_restarts = number <= self.limit;
        if has_restarts && !is_in_vain && self.can_be_joined() {
            Response::Replace(number)
        } else if reports.is_member(serial) {
            Response::GiveUp { has_restarts }
        } else {
            Response::Ignore
        }
    }

    /// Whether the job has formed, and is neither finishing nor gone.
    pub fn can_be_joined(&self) -> bool {
        !self.has_success() && !self.is_over() && self.store.check(&[NOTICE_KEY]).unwrap_or(false)
    }

    /// Whether whatever still runs has been left out, or is a replacement that has nobody left to admit it.
    pub fn is_over(&self) -> bool {
        let reports = self.reports();
        (self.has_success() || !reports.has_members_elsewhere())
            && !self.running().any(|serial| reports.is_member(serial))
    }

    /// The processes that still run, although the job has gone on without them.
    pub fn left_out(&self) -> Vec<usize> {
        let reports = self.reports();
        self.running().filter(|&serial| reports.has_joined(serial) && !reports.is_member(serial)).collect()
    }

    /// Whether a member has failed that the job has not gone on without, and nothing is on its way to replace it.
    pub fn is_stranded(&self) -> bool {
        let reports = self.reports();
        let is_missed = |(serial, process): (usize, &Process)| {
            matches!(process.state, State::Failed(..)) && reports.is_member(serial)
        };
        self.running().all(|serial| reports.has_joined(serial))
            && self.processes.iter().enumerate().any(is_missed)
    }

    /// The number of the restart that would run the whole job again, if all its ranks have failed and one is left.
    /// Replacements that never joined are not counted, since those of a program that does not recover never do.
    pub fn next_run(&self) -> Option<usize> {
        let reports = self.reports();
        let has_replaced =
            |&serial: &usize| self.processes[serial].is_replacement && reports.has_joined(serial);
        let number = self.used_before + (0..self.processes.len()).filter(has_replaced).count() + 1;
        // Starting again beside members that live on would split the job in two.
        let is_gone = !self.has_success() && !reports.has_members_elsewhere();
        (number <= self.limit && is_gone).then_some(number)
    }

    /// The failures that the job has not recovered from, in the order in which they were seen.
    pub fn into_failures(self) -> Vec<(Cause, Instant)> {
        let reports = self.reports();
        // A process that has never joined is no loss, unless none of this launcher's has.
        let has_none_joined = self.joins_running && reports.groups().next().is_none();
        let counts =
            Vec::from_iter((0..self.processes.len()).map(|it| reports.is_member(it) || has_none_joined));
        let failure = |(process, counts): (Process, bool)| match process.state {
            State::Failed(cause, seen) if counts => Some((cause, seen)),
            _ => None,
        };
        let mut failures = Vec::from_iter(self.processes.into_iter().zip(counts).filter_map(failure));
        failures.sort_by_key(|&(_, seen)| seen);
        failures
    }

    fn has_success(&self) -> bool {
        self.processes.iter().any(|process| matches!(process.state, State::Succeeded))
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.processes.len()).filter(|&serial| matches!(self.processes[serial].state, State::Running))
    }

    fn reports(&self) -> Reports<'_> {
        let latest = (0..self.processes.len()).map(|serial| Membership::read(&self.store, serial)).collect();
        Reports { restarts: self, latest }
    }
}

/// What the processes have reported, read at one time.
struct Reports<'a> {
    restarts: &'a Restarts,
    /// The latest group of each process that has had one, by serial.
    latest: Vec<Option<Membership>>,
}

impl Reports<'_> {
    fn groups(&self) -> impl Iterator<Item = &Membership> {
        self.latest.iter().flatten()
    }

    fn is_founder(&self, serial: usize) -> bool {
        !self.restarts.joins_running && !self.restarts.processes[serial].is_replacement
    }

    fn has_joined(&self, serial: usize) -> bool {
        self.is_founder(serial) || self.latest[serial].is_some()
    }

    /// Whether the process has joined the job, and no later group lacks it.
    fn is_member(&self, serial: usize) -> bool {
        let last = self.latest[serial].as_ref().map(|last| (last.own, last.epoch));
        let (own, epoch) = last.unwrap_or((self.restarts.processes[serial].rank, 0));
        self.has_joined(serial)
            && self.groups().all(|group| group.epoch <= epoch || group.members.contains(&own))
    }

    /// Whether the job may have members that this launcher has not started.
    fn has_members_elsewhere(&self) -> bool {
        let Restarts { processes, has_other_nodes, joins_running, .. } = self.restarts;
        let founders = (0..processes.len()).filter(|&serial| self.is_founder(serial));
        let founders = founders.map(|serial| processes[serial].rank);
        let own = BTreeSet::from_iter(founders.chain(self.groups().map(|group| group.own)));
        let newest = self.groups().map(|group| group.epoch).max();
        let newest = self.groups().filter(|group| Some(group.epoch) == newest);
        let mut ranks = newest.flat_map(|group| group.members.iter().chain(&group.admitted));
        *has_other_nodes || *joins_running || ranks.any(|rank| !own.contains(rank))
    }
}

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
        // A replacement that gives up by itself has found that it cannot join, and another would fare no better.
        let is_in_vain = !self.has_joined(serial) && !cause.is_signal();
        self.processes[serial].state = State::Failed(cause, Instant::now());
        let number =
            self.used_before + self.processes.iter().filter(|it| it.is_replacement).count() + planned + 1;
        let has_restarts = number <= self.limit;
        if has_restarts && !is_in_vain && self.can_be_joined() {
            Response::Replace(number)
        } else if !self.has_joined(serial) || self.is_forgiven(serial) {
            Response::Ignore
        } else {
            Response::GiveUp { has_restarts }
        }
    }

    /// Whether the job has formed, and is neither finishing nor gone.
    pub fn can_be_joined(&self) -> bool {
        !self.has_success() && !self.is_over() && self.store.check(&[NOTICE_KEY]).unwrap_or(false)
    }

    /// Whether whatever still runs has been left out, or is a replacement that has nobody left to admit it.
    pub fn is_over(&self) -> bool {
        let groups = self.groups();
        let is_member = |serial| self.has_joined(serial) && !self.is_left_out(serial, &groups);
        (self.has_success() || !self.has_members_elsewhere(&groups)) && !self.running().any(is_member)
    }

    /// The processes that still run, although the job has gone on without them.
    pub fn left_out(&self) -> Vec<usize> {
        let groups = self.groups();
        self.running()
            .filter(|&serial| self.has_joined(serial) && self.is_left_out(serial, &groups))
            .collect()
    }

    /// Whether a member has failed that the job has not gone on without, and nothing is on its way to replace it.
    pub fn is_stranded(&self) -> bool {
        let groups = self.groups();
        let is_missed = |(serial, process): (usize, &Process)| {
            matches!(process.state, State::Failed(..))
                && self.has_joined(serial)
                && !self.is_left_out(serial, &groups)
        };
        self.running().all(|serial| self.has_joined(serial))
            && self.processes.iter().enumerate().any(is_missed)
    }

    /// The number of the restart that would run the whole job again, if all its ranks have failed and one is left.
    /// Replacements that never joined are not counted, since those of a program that does not recover never do.
    pub fn next_run(&self) -> Option<usize> {
        let has_replaced = |&serial: &usize| self.processes[serial].is_replacement && self.has_joined(serial);
        let number = self.used_before + (0..self.processes.len()).filter(has_replaced).count() + 1;
        // Starting again beside members that live on would split the job in two.
        let is_gone = !self.has_success() && !self.has_members_elsewhere(&self.groups());
        (number <= self.limit && is_gone).then_some(number)
    }

    /// The failures that the job has not recovered from, in the order in which they were seen.
    pub fn into_failures(self) -> Vec<(Cause, Instant)> {
        let groups = self.groups();
        // A process that has never joined is no loss, unless none of this launcher's has.
        let counts = |serial| match self.has_joined(serial) {
            true => !self.is_left_out(serial, &groups),
            false => self.joins_running && groups.is_empty(),
        };
        let counts = Vec::from_iter((0..self.processes.len()).map(counts));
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

    fn has_joined(&self, serial: usize) -> bool {
        self.is_founder(serial) || Membership::read(&self.store, serial).is_some()
    }

    fn is_founder(&self, serial: usize) -> bool {
        !self.joins_running && !self.processes[serial].is_replacement
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.processes.len()).filter(|&serial| matches!(self.processes[serial].state, State::Running))
    }

    /// Whether the job may have members that this launcher has not started.
    fn has_members_elsewhere(&self, groups: &[Membership]) -> bool {
        let founders = (0..self.processes.len()).filter(|&serial| self.is_founder(serial));
        let founders = founders.map(|serial| self.processes[serial].rank);
        let own = BTreeSet::from_iter(founders.chain(groups.iter().map(|group| group.own)));
        let latest = groups.iter().max_by_key(|group| group.epoch);
        self.has_other_nodes
            || self.joins_running
            || latest.is_some_and(|group| group.members.iter().any(|member| !own.contains(member)))
    }

    fn is_forgiven(&self, serial: usize) -> bool {
        self.is_left_out(serial, &self.groups())
    }

    /// The latest group of each process that has had one.
    fn groups(&self) -> Vec<Membership> {
        (0..self.processes.len()).filter_map(|serial| Membership::read(&self.store, serial)).collect()
    }

    fn is_left_out(&self, serial: usize, groups: &[Membership]) -> bool {
        let last = Membership::read(&self.store, serial);
        let (own, epoch) = last.map_or((self.processes[serial].rank, 0), |last| (last.own, last.epoch));
        groups.iter().any(|group| group.epoch > epoch && !group.members.contains(&own))
    }
}

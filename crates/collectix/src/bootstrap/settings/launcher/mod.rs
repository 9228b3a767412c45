//! What a launcher tells the processes that it starts.
//!
//! Detection never fails. A variable is judged only when its value is needed, because a process inherits the
//! variables of every launcher around it, and most of them are not meant for it.

mod mpi;
mod slurm;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use crate::bootstrap::master::SlurmNode;
use crate::error::Result;
use crate::platform::environment::{Environment, parse};

#[derive(Default)]
pub(super) struct Launcher {
    /// The variable that holds this process's rank.
    pub rank: Option<&'static str>,
    /// The variable that holds the number of ranks.
    pub size: Option<&'static str>,
    /// What to tell the user if neither the launcher nor `WORLD_SIZE` gives that number.
    pub missing_size: Option<&'static str>,
    /// How many of the ranks are on this machine.
    pub local_size: Option<usize>,
    /// The variable that lists the job's nodes, in Slurm's notation.
    pub node_list: Option<&'static str>,
    /// Set for a task of a Slurm step.
    pub slurm_node: Option<SlurmNode>,
    /// The same on all ranks, and different for jobs that run at the same time. Errors show it.
    pub job: Option<String>,
    /// Picks the default master port.
    pub job_number: Option<usize>,
    /// A folder on this machine that the launcher removes after the job.
    pub scratch: Option<PathBuf>,
}

impl Launcher {
    /// The innermost launcher. An `mpirun` may run under Slurm, and either in a pod.
    pub fn detect(environment: &Environment) -> Self {
        [mpi::open_mpi, mpi::hydra, mpi::other, slurm::task, kubernetes]
            .into_iter()
            .find_map(|detect| detect(environment))
            .unwrap_or_default()
    }

    /// Forgets what describes the launcher's own processes, if this one's `rank` of `size` says that they are not
    /// the group. Each may start several ranks, or the user may make one group out of several jobs.
    pub fn for_rank(mut self, rank: usize, size: usize, environment: &Environment) -> Self {
        let differs =
            |name: Option<&str>, value| name.is_some_and(|name| hint(environment, name) != Some(value));
        if differs(self.size, size) {
            (self.local_size, self.slurm_node, self.job) = (None, None, None);
        } else if differs(self.rank, rank) {
            self.job = None;
        }
        self
    }

    pub fn first_node(&self, environment: &Environment) -> Result<Option<String>> {
        let read = |name| environment.or(None, name, "a list of nodes", slurm::first_node);
        self.node_list.map_or(Ok(None), read)
    }
}

/// An Indexed Job gives only the index. Most of them are not one group, so the manifest must say that this one is.
fn kubernetes(environment: &Environment) -> Option<Launcher> {
    first_set(environment, &["WORLD_SIZE", "MASTER_ADDR", "COLLECTIX_STORE"])?;
    Some(Launcher { rank: Some(first_set(environment, &["JOB_COMPLETION_INDEX"])?), ..Launcher::default() })
}

pub(super) fn first_set(environment: &Environment, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| environment.text(name).is_some())
}

/// A number that the job can do without, so a malformed one counts as unset.
pub(super) fn hint(environment: &Environment, name: &str) -> Option<usize> {
    parse(&environment.text(name)?)
}

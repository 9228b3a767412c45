//! Starts the process of a rank: with its environment, and on its share of the processors.

use std::ffi::OsString;

use super::Job;
use super::failure::Cause;
use super::port::Port;
use crate::bootstrap::launcher_store::LauncherStore;
use crate::bootstrap::settings::LAUNCHER_STORE_VARIABLE;
use crate::platform::affinity;
use crate::platform::process::{ProcessSpawner, ProcessTree};

pub(super) struct Starter<'a> {
    job: &'a Job,
    program: OsString,
    master: (String, u16),
    _reserved: Option<Port>,
    spawner: ProcessSpawner,
    /// Present if the ranks are pinned.
    processors: Option<Vec<usize>>,
}

impl<'a> Starter<'a> {
    pub fn new(job: &'a Job) -> Result<Self, Cause> {
        let (master, _reserved) = match (&job.nodes, job.master_to_join()) {
            (Some(nodes), _) => (nodes.check(job.ranks).map_err(Cause::Nodes)?, None),
            (None, Some(master)) => (master, None),
            (None, None) => {
                let port = Port::reserve().map_err(Cause::Setup)?;
                ((port.address.ip().to_string(), port.address.port()), Some(port))
            }
        };
        let program = job.program().map_err(Cause::Setup)?;
        let spawner = ProcessSpawner::new().map_err(Cause::Setup)?;
        let processors = job.pin.then(affinity::allowed_processors).transpose().map_err(Cause::Setup)?;
        Ok(Self { job, program, master, _reserved, spawner, processors })
    }

    pub fn start(&self, rank: usize, store: Option<LauncherStore>) -> Result<ProcessTree, Cause> {
        let mut command = self.job.command(&self.program, rank, &self.master);
        match store {
            Some(store) => command.env(LAUNCHER_STORE_VARIABLE, store.to_string()),
            // It may have been inherited from a launcher that started this one.
            None => command.env_remove(LAUNCHER_STORE_VARIABLE),
        };
        let tree = match &self.processors {
            Some(all) => {
                let own = share(all, rank - self.job.own_ranks().start, self.job.ranks);
                affinity::confining_to(own, || self.spawner.spawn(command))
            }
            None => self.spawner.spawn(command),
        };
        tree.map_err(|error| Cause::Start { rank, program: self.program.clone(), error })
    }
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

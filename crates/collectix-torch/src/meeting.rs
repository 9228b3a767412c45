//! One process's part in one reconfiguration.
//!
//! Every process serves the store of a unique id, and the new group meets at that of its rank 0. So no process is
//! needed but the new members. An id serves one meeting only, so what is left of a meeting that failed cannot disturb
//! the next.

use std::time::Duration;

use collectix::{Builder, UniqueId, Work};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{Legend, backend_error, translate};
use crate::group::Group;
use crate::lookout::{LOOK_INTERVAL, Lookout, Peer};

#[pyclass(frozen, module = "collectix._native")]
pub struct Meeting {
    /// Keeps the store open until it is taken.
    served: Mutex<Option<UniqueId>>,
    /// The text of the unique id.
    #[pyo3(get)]
    id: String,
}

#[pymethods]
impl Meeting {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        let id = py.detach(|| Builder::new().unique_id()).map_err(backend_error)?;
        Ok(Self { id: id.to_string(), served: Mutex::new(Some(id)) })
    }

    #[staticmethod]
    fn is_id(text: &str) -> bool {
        text.parse::<UniqueId>().is_ok_and(|id| id.to_string() == text)
    }

    /// Forms the group of the processes that have these ids, in the order of their ranks.
    fn join(&self, py: Python, ids: Vec<String>, rank: usize, timeout: Duration) -> PyResult<Group> {
        // An id that is parsed serves nothing, so a join that is given up does not keep this process's store open.
        let ids: Vec<UniqueId> =
            ids.iter().map(|id| id.parse()).collect::<Result<_, _>>().map_err(backend_error)?;
        // Rank 0 watches all the others, and they learn from it what it has seen.
        let watched = if rank == 0 { 1..ids.len() } else { 0..1 };
        let mut peers = Vec::from_iter(watched.map(|rank| Peer::new(rank, &ids[rank])));

        // The library would go on dialling a dead rank 0 until the timeout, even after the join was given up.
        if rank > 0
            && let Some(why) = py.detach(|| peers[0].failure())
        {
            return Err(backend_error(why));
        }
        let lookout = Lookout::start(peers).map_err(backend_error)?;
        let mut work = Builder::new().id(ids[0].clone()).rank(rank, ids.len()).timeout(timeout).init();
        // A work is not `Sync`, so the closure must hold a unique borrow of it.
        let has_ended = |work: &mut Work<_>| py.detach(move || work.wait_timeout(LOOK_INTERVAL));
        while !has_ended(&mut work) {
            py.check_signals()?;
            self.require_open(rank)?;
            if let Some(why) = lookout.failure() {
                return Err(backend_error(why));
            }
        }
        let group = work.wait().map_err(|error| {
            // Where rank 0 has died, the library may know only that a store has failed.
            let is_vague = rank > 0 && error.ranks().is_empty();
            let why = is_vague.then(|| py.detach(|| lookout.await_failure())).flatten();
            why.map_or_else(|| translate(&error, ""), backend_error)
        })?;
        Ok(Group::new(group, &Legend::default()))
    }

    /// Leaves the reason in this process's store, for the ranks that watch it.
    fn give_up(&self, py: Python, rank: usize, why: &str) {
        let own = self.served.lock().as_ref().map(|id| Peer::new(rank, id));
        py.detach(|| own.into_iter().for_each(|mut own| own.post_failure(why)));
    }

    fn require_open(&self, rank: usize) -> PyResult<()> {
        match *self.served.lock() {
            Some(_) => Ok(()),
            None => Err(backend_error(format_args!("rank {rank} aborted or destroyed its group"))),
        }
    }

    /// Closes the store, and ends a join that another thread is waiting for.
    fn close(&self) {
        self.served.lock().take();
    }
}

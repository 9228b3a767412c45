//! A running call that any number of threads may look at.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use collectix::untyped::Outcome;
use collectix::{ErrorKind, Work};
use futures::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::SIGNAL_INTERVAL;
use crate::error::{Legend, translate};

#[pyclass(frozen, module = "collectix._native")]
pub struct Call(pub Arc<Progress>);

pub struct Progress {
    /// Locked by the one thread that drives it, and taken when it has ended.
    work: Mutex<Option<Work<Outcome>>>,
    result: OnceLock<collectix::Result<Outcome>>,
    /// A call has room for one waker, which a waiting thread displaces. So each wakes this as it leaves.
    watcher: OnceLock<Waker>,
    legend: Legend,
}

impl Call {
    /// A refusal is raised here, since the peers will not hear of the call and nobody may wait for it. It is
    /// marked, so that the Python half does not note it a second time.
    pub fn new(work: Work<Outcome>, legend: &Legend) -> PyResult<Self> {
        let progress = Progress {
            work: Mutex::new(Some(work)),
            result: OnceLock::new(),
            watcher: OnceLock::new(),
            legend: legend.clone(),
        };
        progress.wait(Duration::ZERO);
        match progress.result.get() {
            Some(Err(error)) if error.kind() == ErrorKind::InvalidArgument => {
                let raised = translate(error, legend);
                Python::attach(|py| raised.value(py).setattr("_is_noted", true))?;
                Err(raised)
            }
            _ => Ok(Self(Arc::new(progress))),
        }
    }

    fn outcome(&self) -> PyResult<Option<&Outcome>> {
        self.0
            .result
            .get()
            .map(|result| result.as_ref().map_err(|error| translate(error, &self.0.legend)))
            .transpose()
    }
}

#[pymethods]
impl Call {
    /// Returns whether the call has ended in time, in success or failure.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<Duration>) -> PyResult<bool> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        while !self.0.has_ended() {
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            if !py.detach(|| self.0.wait(left.min(SIGNAL_INTERVAL))) {
                py.check_signals()?;
                if left.is_zero() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Raises the error of a call that has failed.
    fn check(&self) -> PyResult<()> {
        self.outcome().map(drop)
    }

    /// Of a receive that has ended.
    fn sender(&self) -> PyResult<Option<usize>> {
        Ok(match self.outcome()? {
            Some(&Outcome::Sender(rank)) => Some(rank),
            _ => None,
        })
    }

    /// The indices and the values of a sparse reduction that has ended.
    fn rows<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyByteArray>, Bound<'py, PyByteArray>)> {
        let Some(Outcome::Rows(rows)) = self.outcome()? else { unreachable!("asked only of such a call") };
        let indices: Vec<u8> = rows.indices.iter().flat_map(|index| index.to_ne_bytes()).collect();
        Ok((PyByteArray::new(py, &indices), PyByteArray::new(py, &rows.values)))
    }
}

impl Progress {
    fn has_ended(&self) -> bool {
        self.result.get().is_some()
    }

    /// Returns whether the call has ended.
    fn wait(&self, timeout: Duration) -> bool {
        if let Some(mut work) = self.work.try_lock_for(timeout) {
            let has_ended = |work: &mut Work<_>| match timeout {
                Duration::ZERO => work.is_completed(),
                _ => work.wait_timeout(timeout),
            };
            if let Some(ended) = work.take_if(has_ended) {
                self.result.get_or_init(|| ended.wait());
            }
            drop(work);
            self.watcher.get().into_iter().for_each(Waker::wake_by_ref);
        }
        self.has_ended()
    }

    /// Has `watcher` woken now, and whenever it should [`poll`](Self::poll) again.
    pub fn watch(&self, watcher: Waker) {
        self.watcher.get_or_init(|| watcher).wake_by_ref();
    }

    /// Drives the call for its watcher, unless another thread does, and returns whether it has ended.
    pub fn poll(&self) -> bool {
        if let (Some(watcher), Some(mut work)) = (self.watcher.get(), self.work.try_lock())
            && let Some(running) = &mut *work
            && let Poll::Ready(result) = running.poll_unpin(&mut Context::from_waker(watcher))
        {
            self.result.get_or_init(|| result);
            *work = None;
        }
        self.has_ended()
    }
}

//! A call that has been started. It *ends* in the library, and is then *settled*: its steps bring the results to the
//! tensors, on whichever thread first asks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use collectix::ErrorKind;
use collectix::untyped::{Collective, Outcome, Patience};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyByteArray;

use crate::error::{Legend, backend_error, reported, translate};
use crate::gpu::Gpu;
use crate::progress::Progress;
use crate::{SIGNAL_INTERVAL, options};

/// A collective of up to this size usually ends within [`BRIEF_WAIT`] if the other ranks are in step.
const SHORT_CALL_BYTES: usize = 256 << 10;
/// About what it costs to have another thread complete a future.
const BRIEF_WAIT: Duration = Duration::from_micros(100);

/// A Python function of the call, to run once that has succeeded. It runs again if it is interrupted.
pub type Step = Py<PyAny>;

#[pyclass(frozen, from_py_object, module = "collectix._native")]
#[derive(Clone)]
pub struct Call(Arc<Shared>);

struct Shared {
    progress: Arc<Progress>,
    kind: Kind,
    gpu: Option<Gpu>,
    legend: Legend,
    /// The program has begun to wait for it on the host.
    is_awaited: AtomicBool,
    /// A stream has been made to wait for it.
    is_holding: AtomicBool,
    /// Whether `rest` holds anything.
    has_rest: AtomicBool,
    /// Locked while the steps run.
    rest: Mutex<Rest>,
}

pub enum Kind {
    Collective {
        collective: Collective,
        bytes: usize,
        /// PyTorch is going to wait for the work and drop it, so the program never sees that.
        is_hidden: bool,
    },
    Send(Patience),
    Recv(Patience),
}

/// What is left to do once the call has ended.
#[derive(Default)]
struct Rest {
    /// The calls to settle first.
    earlier: Vec<Call>,
    steps: Vec<Step>,
}

impl Call {
    /// A refusal is raised here, since the peers will not hear of the call and nobody may wait for it.
    pub fn new(
        py: Python,
        progress: Arc<Progress>,
        kind: Kind,
        gpu: Option<Gpu>,
        legend: &Legend,
    ) -> PyResult<Self> {
        if let Some(Err(error)) = progress.result()
            && error.kind() == ErrorKind::InvalidArgument
        {
            return Err(reported(py, translate(error, legend)));
        }
        Ok(Self(Arc::new(Shared {
            progress,
            kind,
            gpu,
            legend: legend.clone(),
            is_holding: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            has_rest: AtomicBool::new(false),
            rest: Mutex::default(),
        })))
    }

    pub fn progress(&self) -> &Arc<Progress> {
        &self.0.progress
    }

    pub fn is_awaited(&self) -> bool {
        self.0.is_awaited.load(Relaxed)
    }

    pub fn is_holding(&self) -> bool {
        self.0.is_holding.load(Relaxed)
    }

    /// Adds calls to settle before this one, and steps to run after them.
    pub fn extend(&self, py: Python, earlier: Vec<Call>, steps: Vec<Step>) {
        if !earlier.is_empty() || !steps.is_empty() {
            let mut rest = self.0.rest.lock_py_attached(py);
            rest.earlier.extend(earlier);
            rest.steps.extend(steps);
            self.0.has_rest.store(true, Release);
        }
    }

    /// Returns whether the call has ended in time, in success or failure. Signal handlers run meanwhile.
    pub fn block(&self, py: Python, timeout: Option<Duration>) -> PyResult<bool> {
        let progress = &*self.0.progress;
        if progress.has_ended() {
            return Ok(true);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            if py.detach(|| progress.wait(left.min(SIGNAL_INTERVAL))) {
                return Ok(true);
            }
            py.check_signals()?;
            if left.is_zero() {
                return Ok(false);
            }
        }
    }

    fn outcome(&self) -> PyResult<Option<&Outcome>> {
        let result = self.0.progress.result().map(Result::as_ref).transpose();
        result.map_err(|error| translate(error, &self.0.legend))
    }

    #[cold]
    fn do_rest(&self, py: Python) -> PyResult<()> {
        let mut rest = self.0.rest.lock_py_attached(py);
        if matches!(self.0.progress.result(), Some(Ok(_))) {
            for earlier in &rest.earlier {
                earlier.block(py, None)?;
                earlier.settle(py)?;
            }
            rest.steps.iter().try_for_each(|step| step.call1(py, (self.clone(),)).map(drop))?;
        }
        // Freeing a tensor can run any Python code, so the lock is released first.
        let done = std::mem::take(&mut *rest);
        self.0.has_rest.store(false, Release);
        drop(rest);
        drop(done);
        Ok(())
    }
}

#[pymethods]
impl Call {
    /// Waits for the program, and returns whether the call has ended. With no limit of its own, the group's applies.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<&Bound<PyAny>>) -> PyResult<bool> {
        self.0.is_awaited.store(true, Relaxed);
        self.note_wait();
        if self.0.progress.has_ended() {
            return Ok(true);
        }
        let limit = timeout.map(options::limit).transpose()?.flatten();
        if limit.is_none() {
            self.start_timeout();
        }
        self.block(py, limit)
    }

    /// Tells a recording that the program waits for the call from now on.
    pub fn note_wait(&self) {
        self.0.progress.note_wait();
    }

    /// Makes the current stream wait for a call on a GPU, once that is queued there. Returns false if the host must wait
    /// instead, which includes a call that has ended or has steps to run.
    pub fn hold_stream(&self, py: Python) -> PyResult<bool> {
        let (Some(gpu), Some(end), false) = (&self.0.gpu, &self.0.progress.device_end, self.is_unsettled())
        else {
            return Ok(false);
        };
        self.start_timeout();
        self.note_wait();
        while !py.detach(|| end.wait(SIGNAL_INTERVAL)) {
            py.check_signals()?;
        }
        let stream = gpu.current_stream(py)?;
        let is_holding = py.detach(|| end.hold(&stream)).map_err(backend_error)?;
        self.0.is_holding.fetch_or(is_holding, Relaxed);
        Ok(is_holding)
    }

    /// The GPU of the call's tensors.
    #[getter]
    fn device(&self, py: Python) -> Option<Py<PyAny>> {
        self.0.gpu.as_ref().map(|gpu| gpu.0.clone_ref(py))
    }

    /// Whether the call has ended. This does not block.
    pub fn has_ended(&self, py: Python) -> bool {
        let progress = &*self.0.progress;
        progress.has_ended() || py.detach(|| progress.wait(Duration::ZERO))
    }

    /// As [`has_ended`](Self::has_ended), but gives a short collective on the host a moment to end.
    pub fn ends_soon(&self, py: Python) -> bool {
        let progress = &*self.0.progress;
        let is_short = matches!(self.0.kind, Kind::Collective { bytes: ..=SHORT_CALL_BYTES, .. });
        progress.has_ended() || is_short && self.0.gpu.is_none() && py.detach(|| progress.wait(BRIEF_WAIT))
    }

    /// Lets the group's timeout run for a send or a receive. A collective's has run from its start.
    fn start_timeout(&self) {
        if let Kind::Send(patience) | Kind::Recv(patience) = &self.0.kind {
            patience.end();
        }
    }

    /// Whether settling the call has anything left to do.
    #[getter]
    pub fn is_unsettled(&self) -> bool {
        self.0.has_rest.load(Acquire)
    }

    /// Raises the error of a call that has ended, or brings its results to their tensors.
    pub fn settle(&self, py: Python) -> PyResult<()> {
        if self.is_unsettled() && self.0.progress.has_ended() {
            self.do_rest(py)?;
        }
        self.outcome().map(drop)
    }

    /// Makes this call stand for those too, which were made before it on the same group.
    fn include(&self, py: Python, earlier: Vec<Call>) {
        self.extend(py, earlier, Vec::new());
    }

    /// Whether the call is known to have ended well, with its results in their tensors.
    #[getter]
    fn has_succeeded(&self) -> bool {
        matches!(self.0.progress.result(), Some(Ok(_))) && !self.is_unsettled()
    }

    /// Whether the call has succeeded, and nobody is going to ask anything else of it.
    #[getter]
    fn is_spent(&self) -> bool {
        matches!(self.0.kind, Kind::Collective { is_hidden: true, .. }) && self.has_succeeded()
    }

    #[getter]
    fn name(&self) -> String {
        match self.0.kind {
            Kind::Collective { collective, .. } => collective.to_string(),
            Kind::Send(_) => "send".to_owned(),
            Kind::Recv(_) => "recv".to_owned(),
        }
    }

    #[getter]
    fn has_timed_out(&self) -> bool {
        matches!(self.0.progress.result(), Some(Err(error)) if error.kind() == ErrorKind::Timeout)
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

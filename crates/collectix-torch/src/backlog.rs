//! Keeps a group's collectives in order where copies stand in for tensors.
//!
//! The library runs calls in order. But a copy is taken when its call is made, and is written back after that has
//! ended, so it could miss an earlier call's result or hide its own from a later one.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::call::Call;
use crate::memory::{Memory, Tensors};
use crate::tensor::{Extent, Tensor, storage_extents};

/// No Python code runs under its locks, and nothing waits there.
#[derive(Default)]
pub struct Backlog {
    /// The calls that may not have ended, oldest first, with the bytes that the library writes.
    running: Mutex<VecDeque<Entry>>,
    /// The calls whose steps may not have run, with the bytes that those write.
    unsettled: Mutex<VecDeque<Entry>>,
}

type Entry = (Call, Vec<Extent>);

impl Backlog {
    /// The memory for the next call, once that is sure to see the results of those before it.
    pub fn stage(&self, py: Python, tensors: Tensors) -> PyResult<Memory> {
        prune(&self.running, |call| call.has_ended(py));
        prune(&self.unsettled, |call| !call.is_unsettled());
        await_calls(py, writers(&self.unsettled, tensors.iter())?)?;
        let memory = Memory::of(tensors)?;
        let missed = if memory.has_copies { writers(&self.running, tensors.iter())? } else { Vec::new() };
        if missed.is_empty() {
            return Ok(memory);
        }
        await_calls(py, missed)?;
        Memory::of(tensors)
    }

    /// Waits until these tensors hold the results of all calls so far.
    pub fn await_results(&self, py: Python, tensors: &[Tensor]) -> PyResult<()> {
        [&self.unsettled, &self.running]
            .into_iter()
            .try_for_each(|calls| await_calls(py, writers(calls, tensors)?))
    }

    pub fn note_running(&self, call: &Call, written: Vec<Extent>) {
        if !call.progress().has_ended() {
            self.running.lock().push_back((call.clone(), written));
        }
    }

    pub fn note_unsettled(&self, call: &Call, outputs: &[Tensor]) -> PyResult<()> {
        let entry = (call.clone(), storage_extents(outputs)?);
        self.unsettled.lock().push_back(entry);
        Ok(())
    }

    /// The calls that are not known to have ended, oldest first.
    pub fn running(&self) -> Vec<Call> {
        self.running.lock().iter().map(|(call, _)| call.clone()).collect()
    }

    pub fn unsettled(&self) -> Vec<Call> {
        self.unsettled.lock().iter().map(|(call, _)| call.clone()).collect()
    }

    /// Lets go of the calls, which would keep their group open.
    pub fn clear(&self) {
        [&self.running, &self.unsettled].into_iter().for_each(|calls| prune(calls, |_| true));
    }
}

/// Drops the oldest calls for as long as they are done.
fn prune(calls: &Mutex<VecDeque<Entry>>, is_done: impl Fn(&Call) -> bool) {
    let oldest = || calls.lock().front().map(|(call, _)| call.clone());
    while let Some(done) = oldest().filter(&is_done) {
        let mut calls = calls.lock();
        // Another thread may have dropped it meanwhile.
        if calls.front().is_some_and(|(call, _)| Arc::ptr_eq(call.progress(), done.progress())) {
            calls.pop_front();
        }
    }
}

/// Those of the calls that write to the storage of any of these tensors.
fn writers<'a, 'py: 'a>(
    calls: &Mutex<VecDeque<Entry>>,
    tensors: impl IntoIterator<Item = &'a Tensor<'py>>,
) -> PyResult<Vec<Call>> {
    if calls.lock().is_empty() {
        return Ok(Vec::new());
    }
    let used = storage_extents(tensors)?;
    let is_used =
        |written: &Extent| used.iter().any(|used| written.start < used.end && used.start < written.end);
    let calls = calls.lock();
    Ok(calls
        .iter()
        .filter(|(_, written)| written.iter().any(is_used))
        .map(|(call, _)| call.clone())
        .collect())
}

/// An earlier call's error is for its own work to raise. The group has failed, so the next call will say so too.
fn await_calls(py: Python, calls: Vec<Call>) -> PyResult<()> {
    for call in calls {
        // Whatever reads a GPU's tensors next does so on the current stream.
        if call.hold_stream(py)? {
            continue;
        }
        call.block(py, None)?;
        if let Some(Ok(_)) = call.progress().result() {
            call.settle(py)?;
        }
    }
    Ok(())
}

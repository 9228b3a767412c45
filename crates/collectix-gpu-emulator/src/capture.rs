//! Stream capture, in which a stream's work goes into a graph and does not run.
//!
//! The graph is never built. What is emulated is which calls are forbidden meanwhile, and that making one
//! invalidates the capture. On hardware a global capture restricts the whole process. Here it restricts the calls
//! that are made on its own device, so that tests on different devices can run at once.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, ThreadId};

use crate::error::HipError;

/// How a capture, or a thread, treats the calls that may be unsafe during a capture.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum CaptureMode {
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

thread_local! {
    pub static THREAD_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

/// One capture, shared by the streams that have joined it and the events that were recorded in it.
pub struct Capture {
    /// The stream on which it began.
    pub origin: usize,
    mode: CaptureMode,
    thread: ThreadId,
    is_invalidated: AtomicBool,
}

impl Capture {
    pub fn begin(origin: usize, mode: CaptureMode) -> Self {
        Self { origin, mode, thread: thread::current().id(), is_invalidated: AtomicBool::new(false) }
    }

    /// Whether it forbids this thread to make unsafe calls, such as an allocation or a query.
    pub fn restricts_this_thread(&self) -> bool {
        let is_own = self.thread == thread::current().id();
        match (THREAD_MODE.get(), self.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => is_own,
        }
    }

    /// Spoils the capture, and hands back the error for the call that did so.
    pub fn invalidate(&self, error: HipError) -> HipError {
        self.is_invalidated.store(true, SeqCst);
        error
    }

    pub fn is_invalidated(&self) -> bool {
        self.is_invalidated.load(SeqCst)
    }
}

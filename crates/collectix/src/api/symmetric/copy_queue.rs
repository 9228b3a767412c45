//! Keeps a member's direct accesses in order while the worker makes the long ones.
//!
//! A short access to mapped memory is made on the caller's stack. A long one would hold an executor, so it joins this
//! queue, which the worker drains. While the queue is not empty every later access joins it too, so none overtakes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use parking_lot::Mutex;

use crate::runtime::Runtime;

type Access = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(in crate::api) struct CopyQueue {
    waiting: Mutex<VecDeque<Access>>,
    /// Counts the access that is being made too.
    len: AtomicUsize,
}

impl CopyQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len.load(Acquire) == 0
    }

    /// Has the worker make an access after all those before it. The access reports its own end, and never panics.
    pub fn push(self: &Arc<Self>, runtime: &dyn Runtime, access: Access) {
        self.waiting.lock().push_back(access);
        if self.len.fetch_add(1, AcqRel) == 0 {
            let queue = Arc::clone(self);
            runtime.spawn_blocking(Box::new(move || queue.drain()));
        }
    }

    fn drain(&self) {
        loop {
            let access =
                self.waiting.lock().pop_front().expect("an access is counted only once it is queued");
            access();
            if self.len.fetch_sub(1, AcqRel) == 1 {
                return;
            }
        }
    }
}

//! Lets an exiting process finish a short job, such as a file that is half written.
#![allow(unsafe_code)]

use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fork;

static DELAYS: Mutex<Vec<Delay>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
struct Delay {
    until: Instant,
    /// A forked child inherits the list, but not the threads that would end the delays.
    generation: usize,
}

/// While this exists, and for a limited time, the C library's `exit` waits.
pub(crate) struct ExitDelay(Delay);

impl ExitDelay {
    pub fn new(limit: Duration) -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| _ = atexit(wait_for_delays));
        let delay = Delay { until: Instant::now() + limit, generation: fork::generation() };
        DELAYS.lock().push(delay);
        Self(delay)
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        let mut delays = DELAYS.lock();
        if let Some(index) = delays.iter().position(|&delay| delay == self.0) {
            delays.swap_remove(index);
        }
    }
}

// SAFETY: this is the C library's signature, and the function only stores the pointer.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn wait_for_delays() {
    const POLL_INTERVAL: Duration = Duration::from_millis(1);
    let holds = |delay: &Delay| delay.generation == fork::generation() && Instant::now() < delay.until;
    // In a forked child, the lock may be held by a thread that is not there.
    while DELAYS.try_lock_for(100 * POLL_INTERVAL).is_some_and(|delays| delays.iter().any(holds)) {
        std::thread::sleep(POLL_INTERVAL);
    }
}

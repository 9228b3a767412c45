//! Lets an exiting process finish a short job, such as a file that is half written or frames that are on their way.
#![allow(unsafe_code)]

use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use super::fork;

static DELAYS: Mutex<Slab<Delay>> = Mutex::new(Slab::new());
/// Each hook is kept with the generation of the process that added it.
static HOOKS: Mutex<Slab<(usize, Hook)>> = Mutex::new(Slab::new());

/// How long an exit waits for its hooks to be called. No new thread runs while Windows unloads a library.
const HOOK_LIMIT: Duration = Duration::from_millis(500);

type Hook = Box<dyn Fn() + Send>;

struct Delay {
    until: Instant,
    /// A forked child inherits the list, but not the threads that would end the delays.
    generation: usize,
}

/// While this exists, and for a limited time, the C library's `exit` waits.
pub(crate) struct ExitDelay(usize);

impl ExitDelay {
    pub fn new(limit: Duration) -> Self {
        install_handler();
        Self(DELAYS.lock().insert(Delay { until: Instant::now() + limit, generation: fork::generation() }))
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        DELAYS.lock().remove(self.0);
    }
}

/// While this exists, the C library's `exit` first calls its function, which may create an [`ExitDelay`].
pub(crate) struct ExitHook(usize);

impl ExitHook {
    pub fn new(hook: impl Fn() + Send + 'static) -> Self {
        install_handler();
        Self(HOOKS.lock().insert((fork::generation(), Box::new(hook))))
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let _dropped_outside_the_lock = HOOKS.lock().remove(self.0);
    }
}

fn install_handler() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| _ = atexit(wait_for_delays));
}

// SAFETY: this is the C library's signature, and the function only stores the pointer.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

fn own_hooks(hooks: &Slab<(usize, Hook)>) -> impl Iterator<Item = &Hook> {
    hooks.iter().filter(|(_, (generation, _))| *generation == fork::generation()).map(|(_, (_, hook))| hook)
}

extern "C" fn wait_for_delays() {
    const POLL_INTERVAL: Duration = Duration::from_millis(1);
    let holds =
        |(_, delay): (usize, &Delay)| delay.generation == fork::generation() && Instant::now() < delay.until;
    // In a forked child, a lock may be held by a thread that is not there.
    if HOOKS.try_lock_for(100 * POLL_INTERVAL).is_some_and(|hooks| own_hooks(&hooks).next().is_some()) {
        // The exiting thread's thread-local values have been destroyed, and waking a task needs some.
        let until_called = ExitDelay::new(HOOK_LIMIT);
        _ = std::thread::Builder::new().spawn(move || {
            own_hooks(&HOOKS.lock()).for_each(|hook| hook());
            drop(until_called);
        });
    }
    while DELAYS.try_lock_for(100 * POLL_INTERVAL).is_some_and(|delays| delays.iter().any(holds)) {
        std::thread::sleep(POLL_INTERVAL);
    }
}

//! Lets any thread see a Ctrl-C. Python shows it only to the main thread, and only once that runs Python again.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SA_SIGINFO, SIG_DFL, SIG_IGN, SIGINT, sigaction, sighandler_t};
use pyo3::pyfunction;

static INTERRUPTS: AtomicUsize = AtomicUsize::new(0);
/// The only handler that is ever wrapped. A later one might itself call ours.
static PYTHONS: OnceLock<sighandler_t> = OnceLock::new();

/// How many have come while they were counted, which is from a `start` until the program next sets a handler.
#[pyfunction]
pub fn count_interrupts(start: bool) -> usize {
    if start {
        wrap_handler();
    }
    INTERRUPTS.load(Relaxed)
}

fn wrap_handler() {
    // SAFETY: all zeros are a valid action, and ours differs from the current one only in its handler. The
    // interpreter's lock keeps Python from setting another between the two calls.
    unsafe {
        let mut action: sigaction = std::mem::zeroed();
        sigaction(SIGINT, std::ptr::null(), &mut action);
        let handler = action.sa_sigaction;
        let is_plain = action.sa_flags & SA_SIGINFO == 0 && ![SIG_DFL, SIG_IGN].contains(&handler);
        if is_plain && *PYTHONS.get_or_init(|| handler) == handler {
            action.sa_sigaction = on_interrupt as *const () as sighandler_t;
            sigaction(SIGINT, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn on_interrupt(signal: c_int) {
    if let Some(&handler) = PYTHONS.get() {
        // SAFETY: it was installed without `SA_SIGINFO`, so this is its type.
        let handler = unsafe { std::mem::transmute::<sighandler_t, extern "C" fn(c_int)>(handler) };
        handler(signal);
    }
    INTERRUPTS.fetch_add(1, Relaxed);
}

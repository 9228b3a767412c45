//! Catches `SIGINT`, `SIGTERM` and `SIGHUP` for as long as anybody listens, and no longer.
//!
//! tokio and signal-hook never give a signal back, which would leave the calling program deaf to Ctrl-C.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::sync::{LazyLock, OnceLock};
use std::{mem, ptr, thread};

use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::Signal;

static HANDLERS: Mutex<Handlers> = Mutex::new(Handlers { listeners: 0, displaced: Vec::new() });
static CAUGHT: LazyLock<broadcast::Sender<Signal>> = LazyLock::new(|| broadcast::Sender::new(16));
/// Leads from the handler to the relay thread. Never closed, because a handler may still be running.
static RELAY: OnceLock<UnixStream> = OnceLock::new();

struct Handlers {
    listeners: usize,
    displaced: Vec<(Signal, libc::sigaction)>,
}

/// The requests to stop that this process receives. Every listener hears all of them.
pub(crate) struct Interrupts(broadcast::Receiver<Signal>);

impl Interrupts {
    pub(crate) fn catch() -> io::Result<Self> {
        let mut handlers = HANDLERS.lock();
        if RELAY.get().is_none() {
            let relay = start_relay()?;
            RELAY.get_or_init(|| relay);
        }
        let caught = CAUGHT.subscribe();
        if handlers.listeners == 0 {
            handlers.displaced = [Signal::INTERRUPT, Signal::TERMINATE, Signal::HANG_UP]
                .into_iter()
                .filter(|&signal| !is_under_nohup(signal))
                .map(|signal| (signal, install(signal)))
                .collect();
        }
        handlers.listeners += 1;
        Ok(Self(caught))
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Signal {
        loop {
            // The only error is having fallen behind, and then newer signals are waiting.
            if let Ok(signal) = self.0.recv().await {
                return signal;
            }
        }
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        let mut handlers = HANDLERS.lock();
        handlers.listeners -= 1;
        if handlers.listeners == 0 {
            for (signal, action) in handlers.displaced.drain(..) {
                // SAFETY: `action` is what the system gave us for this same signal.
                unsafe { libc::sigaction(signal.0, &action, ptr::null_mut()) };
            }
        }
    }
}

fn start_relay() -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    writer.set_nonblocking(true)?;
    thread::Builder::new().name("collectix-signals".into()).spawn(move || {
        for number in BufReader::new(reader).bytes().map_while(Result::ok) {
            let _ = CAUGHT.send(Signal(number.into()));
        }
    })?;
    Ok(writer)
}

extern "C" fn handle(number: c_int) {
    if let Some(relay) = RELAY.get() {
        let _ = rustix::io::write(relay, &[number as u8]);
    }
}

/// Returns the action that was displaced.
fn install(signal: Signal) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, the pointers are to live locals, and `handle` is
    // async-signal-safe: an atomic load and a `write` that cannot block.
    unsafe {
        let [mut action, mut displaced]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = handle as extern "C" fn(c_int) as libc::sighandler_t;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal.0, &action, &mut displaced);
        displaced
    }
}

fn is_under_nohup(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    let current = unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.0, ptr::null(), &mut current);
        current
    };
    signal == Signal::HANG_UP && current.sa_sigaction == libc::SIG_IGN
}

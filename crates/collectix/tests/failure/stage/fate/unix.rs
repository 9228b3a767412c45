//! By signals.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{process, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::stage::board;

pub fn die() -> ! {
    strike(Signal::KILL)
}

/// Stops for good.
pub fn stop() -> ! {
    strike(Signal::STOP)
}

/// Stops until another rank calls [`resume`].
pub fn pause() {
    board::post(&format!("paused-{}", board::me()), &process::id().to_string());
    kill_process(getpid(), Signal::STOP).unwrap();
    // The signal may take a moment to reach this thread.
    board::read(&format!("called-{}", board::me()));
    board::mark(&format!("resumed-{}", board::me()));
}

pub fn resume(rank: usize) {
    let pid = Pid::from_raw(board::read(&format!("paused-{rank}")).parse().unwrap()).unwrap();
    board::mark(&format!("called-{rank}"));
    // It may not have stopped yet.
    board::until(|| board::has(&format!("resumed-{rank}")) || kill_process(pid, Signal::CONT).is_err());
}

/// Runs `body` in a forked child, and returns whether that went without a panic.
pub fn in_child(body: impl FnOnce()) -> bool {
    waitpid(Some(fork(body)), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
}

/// Forks a child that does nothing until the job is over.
pub fn fork_idler() {
    // Not through `std`, whose lock on the input was held by a thread that the child lacks.
    // SAFETY: the buffer has the byte that may be read.
    fork(|| _ = unsafe { libc::read(0, [0_u8].as_mut_ptr().cast(), 1) });
}

fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: the child needs only the allocator, which the C library keeps usable, and never returns.
    match unsafe { libc::fork() } {
        0 => {
            let has_failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: it takes any status.
            unsafe { libc::_exit(has_failed.into()) }
        }
        -1 => panic!("cannot fork"),
        child => Pid::from_raw(child).unwrap(),
    }
}

fn strike(signal: Signal) -> ! {
    board::retire();
    board::mark("fault");
    kill_process(getpid(), signal).unwrap();
    loop {
        thread::park();
    }
}

pub fn was_struck(status: process::ExitStatus) -> bool {
    status.code().is_none()
}

//! HIP's own functions, as of ROCm 6.

mod device;
mod memory;
mod stream;

use std::cell::Cell;

use crate::error::{HipError, Outcome};
use crate::gpu::Gpu;
use crate::machine::machine;

type Status = u32;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

/// Counts a call against the current device, and runs `body` there unless a fault is due.
fn call(name: &'static str, body: impl FnOnce(&'static Gpu) -> Outcome) -> Status {
    let outcome = machine().current().and_then(|gpu| {
        *gpu.calls.lock().entry(name).or_default() += 1;
        gpu.faults.pass(name)?;
        body(gpu)
    });
    outcome.map_or_else(
        |error| {
            LAST_ERROR.set(error as Status);
            error as Status
        },
        |()| 0,
    )
}

/// A result's place, which may be null or uninitialised.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Outcome {
    out.ok_or(HipError::InvalidValue)?.write(value);
    Ok(())
}

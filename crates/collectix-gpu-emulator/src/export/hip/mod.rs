//! HIP's own functions, as of ROCm 6.

pub mod capture;
pub mod device;
pub mod memory;
pub mod sharing;
pub mod stream;

use std::cell::Cell;

use crate::error::{HipError, HipResult};
use crate::gpu::Gpu;
use crate::machine::machine;

pub type Status = u32;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

/// Counts a call against the current device, and runs `body` there unless a fault is due.
fn call(name: &'static str, body: impl FnOnce(&'static Gpu) -> HipResult) -> Status {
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

/// As [`call`], for a function that a capture may forbid.
fn call_outside_capture(name: &'static str, body: impl FnOnce(&'static Gpu) -> HipResult) -> Status {
    call(name, |gpu| {
        machine().streams.lock().check_unsafe_call(gpu)?;
        body(gpu)
    })
}

/// A result's place, which may be null or uninitialised.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

pub fn put<T>(out: Out<T>, value: T) -> HipResult {
    out.ok_or(HipError::InvalidValue)?.write(value);
    Ok(())
}

/// # Safety
/// There must be room for `len` bytes at `place`.
#[allow(unsafe_code)]
unsafe fn put_text(place: *mut u8, len: std::ffi::c_int, text: &str) -> HipResult {
    let text = format!("{text}\0");
    if place.is_null() || len < text.len() as _ {
        return Err(HipError::InvalidValue);
    }
    // SAFETY: the caller vouches for the room.
    unsafe { place.copy_from(text.as_ptr(), text.len()) };
    Ok(())
}

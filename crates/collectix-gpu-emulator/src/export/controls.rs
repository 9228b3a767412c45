//! The functions that HIP does not have. [`Control`](crate::Control) describes them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use collectix_device::Direction;

use crate::capture::CaptureMode;
use crate::error::{HipError, broken, require};
use crate::fault::Effect;
use crate::gpu::{Gpu, Usage};
use crate::machine::{CURRENT, boot, machine};
use crate::work::StreamOp;

fn gpu(device: usize) -> &'static Gpu {
    machine().gpus.get(device).unwrap_or_else(|| broken("only a device that exists can be controlled"))
}

/// Returns the number of devices, which differs if the machine was already running.
#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorBoot(devices: usize) -> usize {
    boot(Some(devices)).gpus.len()
}

/// `site` is the name of a function, `copy`, `kernel` or `ncclKernel`. An `error` of 0 is a hang.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipEmulatorInject(device: usize, site: *const c_char, nth: usize, error: u32) {
    require(nth > 0, "the calls before a fault are counted from 1");
    let effect = match error {
        0 => Effect::Hang,
        _ => Effect::Fail(HipError::from_repr(error).unwrap_or(HipError::Unknown)),
    };
    // SAFETY: the caller passes a C string.
    gpu(device).faults.arm(&unsafe { CStr::from_ptr(site) }.to_string_lossy(), nth, effect);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorRelease(device: usize) {
    gpu(device).faults.release();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipEmulatorFill(
    device: usize,
    stream: usize,
    target: usize,
    len: usize,
    pattern: *const u8,
    pattern_len: usize,
    delay_ns: u64,
) {
    require(pattern_len > 0, "a pattern may not be empty");
    // SAFETY: the caller passes that many bytes.
    let pattern = unsafe { std::slice::from_raw_parts(pattern, pattern_len) }.to_vec();
    let stream = machine().streams.lock().stream(stream, gpu(device));
    let target = machine().span_on(stream.gpu, target, len);
    let fill = StreamOp::Fill { target, pattern, delay: Duration::from_nanos(delay_ns) };
    machine().streams.lock().submit(stream, fill, None);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipEmulatorPeek(target: *mut u8, source: usize, len: usize) {
    let span =
        machine().memory.find(source, len).unwrap_or_else(|| broken("the address must be in device memory"));
    // SAFETY: the caller has room for `len` bytes.
    unsafe { target.copy_from_nonoverlapping(span.bytes().as_ptr(), len) };
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorUsage(device: usize) -> Usage {
    Usage { hanging: gpu(device).faults.hanging(), ..*gpu(device).usage.lock() }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipEmulatorCalls(device: usize, function: *const c_char) -> usize {
    // SAFETY: the caller passes a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy();
    gpu(device).calls.lock().get(&*function).copied().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorCurrent() -> usize {
    CURRENT.get()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorIgnoreWaits(device: usize, ignore: bool) {
    gpu(device).ignores_waits.store(ignore, Relaxed);
    if ignore {
        record_races(device);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorRecordRaces(device: usize) {
    record_races(device);
}

/// One control must not call another, whose name may resolve to the copy that a test has linked in.
fn record_races(device: usize) {
    gpu(device).races.lock().get_or_insert_default();
}

/// Removes the oldest recorded race, copies as much of its text as fits, and returns that length. 0 means none is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipEmulatorTakeRace(device: usize, text: *mut u8, room: usize) -> usize {
    let race =
        gpu(device).races.lock().as_mut().filter(|races| !races.is_empty()).map(|races| races.remove(0));
    let race = race.unwrap_or_default();
    let len = race.len().min(room);
    // SAFETY: the caller has room for that many bytes.
    unsafe { text.copy_from_nonoverlapping(race.as_ptr(), len) };
    len
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorSetHardwareQueues(device: usize, queues: usize) {
    gpu(device).hardware_queues.store(queues, Relaxed);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorOrderLoneTransfers(device: usize) {
    gpu(device).orders_lone_transfers.store(true, Relaxed);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorHasContext(device: usize) -> bool {
    gpu(device).has_context.load(Relaxed)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorSetRates(device: usize, to_host: f64, to_device: f64) {
    gpu(device).engine(Direction::ToHost).lock().rate = to_host;
    gpu(device).engine(Direction::ToDevice).lock().rate = to_device;
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorSetJitter(device: usize, jitter_ns: u64) {
    *gpu(device).jitter.lock() = Duration::from_nanos(jitter_ns);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorSetCollectiveTime(device: usize, time_ns: u64) {
    *gpu(device).collective_time.lock() = Duration::from_nanos(time_ns);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorAdd(
    device: usize,
    stream: usize,
    target: usize,
    elements: usize,
    addend: u32,
    delay_ns: u64,
) {
    let stream = machine().streams.lock().stream(stream, gpu(device));
    let target = machine().span_on(stream.gpu, target, elements * size_of::<u32>());
    let add = StreamOp::Add { target, addend, delay: Duration::from_nanos(delay_ns) };
    machine().streams.lock().submit(stream, add, None);
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorBeginCapture(device: usize, stream: usize) {
    let mut streams = machine().streams.lock();
    let stream = streams.stream(stream, gpu(device));
    let has_begun = streams.begin_capture(stream, CaptureMode::Global).is_ok();
    require(has_begun, "neither the null stream nor a capturing one can begin a capture");
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEmulatorEndCapture(device: usize, stream: usize) -> bool {
    let mut streams = machine().streams.lock();
    let stream = streams.stream(stream, gpu(device));
    let outcome = streams.end_capture(stream);
    require(outcome != Err(HipError::IllegalState), "only a capture that has begun can end");
    outcome.is_ok()
}

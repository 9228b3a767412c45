//! NCCL's functions, for non-blocking communicators only.
#![allow(unsafe_code)]

mod operation;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::cuda::current_device;
use crate::error::{broken, require};
use crate::gpu::Gpu;
use crate::machine::machine;
use crate::nccl::*;

static COMMUNICATORS: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

#[repr(C)]
struct UniqueId([u8; 128]);

/// The fields of `ncclConfig_t` that every version has.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

/// Counts a call against the current device, and runs `body` there unless a fault is due.
fn call(name: &'static str, body: impl FnOnce(&'static Gpu) -> Result<Status, Status>) -> Status {
    let gpu = &machine().gpus[current_device()];
    *gpu.calls.lock().entry(name).or_default() += 1;
    gpu.faults.pass(name).map_err(status_of).and_then(|_| body(gpu)).unwrap_or_else(|status| status)
}

fn find(handle: usize) -> Arc<Communicator> {
    let found = COMMUNICATORS.lock().get(&handle).cloned();
    let found = found.unwrap_or_else(|| broken("a communicator must be alive to be used"));
    require(
        found.gpu.ordinal == current_device(),
        "a communicator must be used while its own device is current",
    );
    found
}

fn register(communicator: &Arc<Communicator>, place: &AtomicUsize) {
    static HANDLES: AtomicUsize = AtomicUsize::new(16);
    let handle = HANDLES.fetch_add(16, SeqCst);
    COMMUNICATORS.lock().insert(handle, communicator.clone());
    place.store(handle, SeqCst);
}

fn unregister(handle: usize) -> Arc<Communicator> {
    let communicator = find(handle);
    COMMUNICATORS.lock().remove(&handle);
    communicator
}

fn check(config: &Config) {
    let is_sound =
        config.magic == 0xcafe_beef && config.size >= size_of::<Config>() && config.version <= version().0;
    require(is_sound && config.blocking == 0, "a communicator must be configured as non-blocking");
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: &mut c_int) -> Status {
    *code = version().0 as c_int;
    call("ncclGetVersion", |_| Ok(SUCCESS))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    c"emulated".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Status {
    call("ncclGetUniqueId", |_| {
        static SWEEP: Once = Once::new();
        SWEEP.call_once(mailbox::sweep);
        let name = format!("{}{}_{:x}\0", mailbox::PREFIX, std::process::id(), fastrand::u64(..));
        id.0[..name.len()].copy_from_slice(name.as_bytes());
        Ok(SUCCESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    place: &AtomicUsize,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> Status {
    call("ncclCommInitRankConfig", |gpu| {
        check(config);
        let id =
            CStr::from_bytes_until_nul(&id.0).ok().filter(|id| !id.is_empty() && (0..size).contains(&rank));
        let new = Communicator::new(
            &id.ok_or(INVALID_ARGUMENT)?.to_string_lossy(),
            rank as usize,
            size as usize,
            gpu,
        )?;
        new.check_ready()?;
        register(&new, place);
        Ok(new.defer(|new| new.rendezvous()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: usize, status: &mut Status) -> Status {
    *status = find(handle).poll();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: usize) -> Status {
    call("ncclCommFinalize", |_| {
        let communicator = find(handle);
        communicator.check_ready()?;
        Ok(communicator.defer(|communicator| {
            communicator.finalize();
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> Status {
    call("ncclCommDestroy", |_| {
        let communicator = unregister(handle);
        require(communicator.is_idle_and_healthy(), "only an idle and healthy communicator may be destroyed");
        communicator.destroy();
        Ok(SUCCESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> Status {
    call("ncclCommAbort", |_| {
        unregister(handle).abort();
        Ok(SUCCESS)
    })
}

//! Safe handles for the part of libibverbs that a reliable connection needs. The library is loaded on first use.
//!
//! Each handle keeps alive whatever it was made from, so they may be dropped in any order. Making, changing and dropping
//! one calls the driver, and so may block. Posting and polling do not.

#![allow(unsafe_code)]

mod device;
#[cfg(test)]
mod header_check;
mod queue_pair;
mod sys;

use std::error::Error;
use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use collectix_core::critical::assert_may_block;
use rustix::process::{Resource, getrlimit};

pub(crate) use self::device::{Device, Gid, GidKind, Port, Region, devices};
pub(crate) use self::queue_pair::{Completion, QueuePair, RemoteMemory, WorkRequest};
use self::sys::Functions;
use super::fork;

const LIBRARY: &str = "libibverbs.so.1";

fn library() -> io::Result<&'static Functions> {
    static FUNCTIONS: LazyLock<Result<Functions, String>> = LazyLock::new(|| load(LIBRARY));
    FUNCTIONS.as_ref().map_err(|why| io::Error::other(why.clone()))
}

fn load(name: &str) -> Result<Functions, String> {
    let cause = |error: libloading::Error| error.source().map_or(error.to_string(), ToString::to_string);
    // SAFETY: the library's initialisers may run on any thread.
    let library = unsafe { libloading::Library::new(name) }
        .map_err(|error| format!("cannot load {name}, which is part of rdma-core: {}", cause(error)))?;
    // SAFETY: a library of this name is libibverbs, and it is never unloaded.
    let functions = unsafe { Functions::find(Box::leak(Box::new(library))) }
        .map_err(|error| format!("{name} is older than rdma-core 35: {}", cause(error)))?;
    // Before Linux 5.12 a fork would take the adapter's queues away from the parent, unless the library withholds them.
    // SAFETY: neither takes an argument. The second refuses if the program has registered memory already.
    unsafe {
        if (functions.ibv_is_fork_initialized)() == sys::IBV_FORK_DISABLED {
            (functions.ibv_fork_init)();
        }
    }
    Ok(functions)
}

/// How many bytes an unprivileged process may register, if there is a limit.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// An object of the library, with the function that destroys it.
struct Handle<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the parent's descriptor, so what it destroyed would be the parent's.
    generation: usize,
}

// SAFETY: libibverbs lets any thread use any object, also at the same time as others.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// `pointer` must be what `function` has just returned, and `destroy` its counterpart. The handle must be dropped
    /// before the objects that it was made from.
    unsafe fn new(
        function: &str,
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(|| explain(function, &io::Error::last_os_error()))?;
        assert_may_block(function);
        fork::watch();
        Ok(Self { pointer, destroy, generation: fork::generation() })
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: the object is alive, and whatever was made from it has been destroyed.
            unsafe { (self.destroy)(self.get()) };
        }
    }
}

/// Most functions return zero or an error's number. Some providers return -1 and set `errno`.
fn check(function: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(explain(function, &io::Error::last_os_error())),
        _ => Err(explain(function, &io::Error::from_raw_os_error(status.abs()))),
    }
}

fn explain(function: &str, error: &io::Error) -> io::Error {
    let pins_memory = matches!(function, "ibv_reg_mr" | "ibv_create_cq" | "ibv_create_qp");
    let is_refusal = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let hint = match locked_memory_limit().filter(|_| pins_memory && is_refusal) {
        Some(limit) => format!("; the locked-memory limit is {} KiB, and `ulimit -l` raises it", limit >> 10),
        None => String::new(),
    };
    io::Error::new(error.kind(), format!("{function}: {error}{hint}"))
}

#[cfg(test)]
mod tests {
    use super::load;

    #[test]
    fn a_library_that_is_missing_or_lacks_a_function_is_named() {
        let missing = load("libno-such-verbs.so.1").err().unwrap();
        assert!(missing.starts_with("cannot load libno-such-verbs.so.1"), "{missing}");
        let lacking = load("libc.so.6").err().unwrap();
        assert!(lacking.contains("older than rdma-core 35") && lacking.contains("ibv_"), "{lacking}");
    }
}

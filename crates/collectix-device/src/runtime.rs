//! The raw calls that a vendor's runtime must offer. Each acts on the thread's current device.
#![allow(unsafe_code)]

use std::ffi::c_void;

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From device memory to host memory.
    ToHost,
    /// From host memory to device memory.
    ToDevice,
    /// From device memory to device memory.
    Across,
}

/// What one of our own streams is for, which decides its priority.
///
/// HIP maps the streams of each priority to four hardware queues, and a stream that waits holds up the others on its queue.
/// So there each purpose has a priority of its own, which is not that of the program's ordinary streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Copies that never wait for anything.
    Copies,
    /// Work that waits for other ranks.
    Collectives,
}

/// A stream, an event or an address, which is opaque to the host.
#[derive(Clone, Copy, Debug)]
pub struct Handle(pub *mut c_void);

// SAFETY: a handle is only a name, and the runtimes accept theirs from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// As a stream, the current device's default one.
    pub const NULL: Self = Self(std::ptr::null_mut());
}

/// Which of a thread's calls are forbidden while a graph is being captured. HIP and CUDA number the modes alike.
pub type CaptureMode = std::ffi::c_uint;
/// No call is forbidden merely because some stream of the process is capturing.
pub(crate) const RELAXED_CAPTURE: CaptureMode = 2;

/// A failed call and its error, both as the vendor names them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverFailure {
    pub call: &'static str,
    pub name: Box<str>,
}

pub type DriverResult<T = ()> = Result<T, DriverFailure>;

/// The unsafe methods need live handles of the current device, and addresses that are valid, on the side
/// that the direction implies, until the work is done. Freeing or destroying a handle ends its life.
pub trait DriverApi: Sync {
    /// Makes a device current. What it returns is for [`leave`](Self::leave), if that is needed.
    fn enter(&self, ordinal: usize) -> DriverResult<Option<usize>>;
    /// Restores what was current before.
    fn leave(&self, entered: usize) -> DriverResult;
    /// Sets the thread's mode of graph capture, and returns the one that it had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> DriverResult<CaptureMode> {
        Ok(mode)
    }

    fn allocate(&self, bytes: usize) -> DriverResult<Handle>;
    /// Waits for the whole device.
    unsafe fn free(&self, memory: Handle) -> DriverResult;
    /// The memory counts as pinned on every device.
    fn allocate_pinned(&self, bytes: usize) -> DriverResult<Handle>;
    /// Waits for the whole device.
    unsafe fn free_pinned(&self, memory: Handle) -> DriverResult;

    /// Runs on the default stream, and is done with the host's memory when it returns.
    unsafe fn copy(&self, target: *mut u8, source: *const u8, len: usize, way: Direction) -> DriverResult;
    /// The host's memory must be pinned.
    unsafe fn queue_copy(
        &self,
        stream: Handle,
        target: *mut u8,
        source: *const u8,
        len: usize,
        way: Direction,
    ) -> DriverResult;
    unsafe fn queue_zeroing(&self, stream: Handle, target: *mut u8, len: usize) -> DriverResult;

    /// The stream is not ordered with the default one.
    fn create_stream(&self) -> DriverResult<Handle>;
    /// The same, at the priority that suits its purpose.
    fn create_stream_for(&self, _purpose: Purpose) -> DriverResult<Handle> {
        self.create_stream()
    }
    /// Whether work on the stream would go into a graph, or invalidate the capture of one.
    unsafe fn is_capturing(&self, _stream: Handle) -> DriverResult<bool> {
        Ok(false)
    }
    unsafe fn destroy_stream(&self, stream: Handle) -> DriverResult;
    unsafe fn synchronize(&self, stream: Handle) -> DriverResult;
    /// The event may be of another device.
    unsafe fn queue_wait(&self, stream: Handle, event: Handle) -> DriverResult;
    /// Holds the stream until a counter in pinned memory has reached `value`.
    unsafe fn queue_counter_wait(&self, _stream: Handle, _counter: *mut u32, _value: u32) -> DriverResult {
        Err(DriverFailure { call: "a stream's wait for a value", name: "the driver lacks it".into() })
    }

    fn create_event(&self) -> DriverResult<Handle>;
    /// The event may be pending.
    unsafe fn destroy_event(&self, event: Handle) -> DriverResult;
    /// The event must not be pending.
    unsafe fn record(&self, event: Handle, stream: Handle) -> DriverResult;
    unsafe fn is_done(&self, event: Handle) -> DriverResult<bool>;
}

/// Names an allocation to the other processes of a host.
pub type IpcHandle = [u8; 64];

/// The calls that share memory between devices and processes. The conditions of [`DriverApi`] apply.
pub(crate) trait SharingApi: Sync {
    /// The device's bus address, which does not depend on the ordinal that a process knows it by.
    fn bus_id(&self, ordinal: usize) -> DriverResult<String>;
    /// Lets the current device reach another's memory.
    fn enable_peer(&self, ordinal: usize) -> DriverResult;

    unsafe fn export(&self, memory: Handle) -> DriverResult<IpcHandle>;
    /// The handle must come from another process, which must not free the memory until it has been closed here.
    unsafe fn import(&self, exported: &IpcHandle) -> DriverResult<Handle>;
    unsafe fn close_import(&self, memory: Handle) -> DriverResult;
}

//! The test's side of the emulator.
//!
//! A test has this crate twice: linked in, and loaded as HIP. Only the loaded copy's machine is used, so
//! every control goes through its C interface.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytemuck::Pod;
use collectix_core::dtype::Element;
use collectix_device::{Device, DeviceBuffer, Stream, ccl, hip};
use libloading::{Library, library_filename};

use crate::export::controls;
use crate::fault::{self, Effect};
use crate::gpu::Usage;

static CONTROL: LazyLock<Control> = LazyLock::new(|| {
    // SAFETY: the library is this crate, which has no initialisers.
    let library = unsafe { Library::new(library_path()) }.expect("the emulator should load");
    Control { library, claimed: AtomicUsize::new(0) }
});

/// The emulator's dynamic library, which Cargo builds for any crate that depends on this one.
pub fn library_path() -> PathBuf {
    if cfg!(feature = "stand-in") {
        return library_filename("amdhip64").into();
    }
    let name = library_filename(env!("CARGO_CRATE_NAME"));
    let program = std::env::current_exe().expect("a test knows its own path");
    // Tests are in `deps`, programs above it and examples beside it. A copy outside it may be stale.
    let mut places = program.ancestors().skip(1).take(2).map(|directory| directory.join("deps").join(&name));
    places
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("no {} near {}", name.display(), program.display()))
}

/// Makes the emulator this process's HIP. Every test may call it.
///
/// # Panics
///
/// If the process has already looked for HIP elsewhere.
pub fn install() -> &'static Control {
    hip::use_library(library_path()).unwrap_or_else(|reason| panic!("cannot install the emulator: {reason}"));
    &CONTROL
}

/// Makes the emulator this process's RCCL and NCCL too.
///
/// A fault for the function `ncclKernel` fires when a collective starts on its stream.
pub fn install_collectives() {
    for kind in [ccl::CclKind::Rccl, ccl::CclKind::Nccl] {
        kind.library_at(&library_path())
            .unwrap_or_else(|reason| panic!("cannot install the emulator: {reason}"));
    }
}

/// As [`install`], with enough devices for each test to [claim](Control::claim) its own.
///
/// # Panics
///
/// Also if the emulator is already running with another number.
pub fn install_with(devices: usize) -> &'static Control {
    assert_eq!(CONTROL.boot(devices), devices, "the emulator already has another number of devices");
    install()
}

/// Injects faults, runs kernels and reads counts. Everything is per device, so that tests on different
/// devices can run at once.
pub struct Control {
    library: Library,
    claimed: AtomicUsize,
}

/// Calls the loaded copy of a control, with the type of the linked one.
macro_rules! loaded {
    ($control:ident.$name:ident($($argument:expr),*)) => {{
        let linked = controls::$name as unsafe extern "C" fn($(loaded!(@infer $argument)),*) -> _;
        // SAFETY: both copies come from one source. The emulator checks device addresses and handles, and
        // every other pointer comes from a live slice or string, with its length.
        unsafe { $control.loaded_function(linked, stringify!($name))($($argument),*) }
    }};
    (@infer $argument:expr) => { _ };
}

impl Control {
    /// A device that no other caller of this method gets. Device 0 is left out, because every thread
    /// starts there and would disturb its counts.
    pub fn claim(&self) -> Device {
        Device::hip(self.claimed.fetch_add(1, Relaxed) + 1).expect("install_with should give enough devices")
    }

    /// Injects a fault into the `nth` call of `function` from now, counting from 1, that is made with `device` current.
    ///
    /// The name `kernel` stands for the start of a kernel that fills or adds. An error there is sticky, as in a copy.
    pub fn inject_call(&self, device: &Device, function: &str, nth: usize, effect: Effect) {
        let site = c_string(function);
        let error = match effect {
            Effect::Fail(error) => error as u32,
            Effect::Hang => 0,
        };
        loaded!(self.hipEmulatorInject(device.ordinal(), site.as_ptr(), nth, error));
    }

    /// Injects a fault into the `nth` copy from now, counting from 1, when half its bytes have moved.
    ///
    /// An error is sticky: the device's work is abandoned, and its calls return the error until it is
    /// released. Only `hipStreamSynchronize` and the other waits then show that a copy has really stopped.
    pub fn inject_copy(&self, device: &Device, nth: usize, effect: Effect) {
        self.inject_call(device, fault::COPY, nth, effect);
    }

    /// Ends the device's hangs and its sticky error, and forgets the faults that have not fired.
    pub fn release(&self, device: &Device) {
        loaded!(self.hipEmulatorRelease(device.ordinal()));
    }

    /// Queues a kernel that takes `delay`, and then repeats `pattern` over the whole of `buffer`.
    pub fn fill<T: Element>(
        &self,
        stream: &Stream,
        buffer: &DeviceBuffer<T>,
        pattern: &[T],
        delay: Duration,
    ) {
        let (device, stream) = (stream.device().ordinal(), stream.as_raw().addr());
        let (target, len) = (buffer.as_ptr().addr(), buffer.len() * size_of::<T>());
        let (pattern, delay) = (bytemuck::cast_slice::<T, u8>(pattern), delay.as_nanos() as u64);
        if len > 0 {
            loaded!(self.hipEmulatorFill(
                device,
                stream,
                target,
                len,
                pattern.as_ptr(),
                pattern.len(),
                delay
            ));
        }
    }

    /// Queues a kernel that takes `delay`, and then adds `addend` to each of the `len` elements at `address`, wrapping.
    pub fn add(&self, stream: &Stream, address: *mut u32, len: usize, addend: u32, delay: Duration) {
        let (device, stream) = (stream.device().ordinal(), stream.as_raw().addr());
        if len > 0 {
            loaded!(self.hipEmulatorAdd(
                device,
                stream,
                address.addr(),
                len,
                addend,
                delay.as_nanos() as u64
            ));
        }
    }

    /// Begins to capture `stream` in global mode. Until the capture ends, the stream's new work does not run.
    pub fn begin_capture(&self, stream: &Stream) {
        loaded!(self.hipEmulatorBeginCapture(stream.device().ordinal(), stream.as_raw().addr()));
    }

    /// Ends the capture. Returns false if a forbidden call has invalidated it.
    pub fn end_capture(&self, stream: &Stream) -> bool {
        loaded!(self.hipEmulatorEndCapture(stream.device().ordinal(), stream.as_raw().addr()))
    }

    /// Sets the least time that a kernel of NCCL takes once all its members have started.
    pub fn set_collective_time(&self, device: &Device, time: Duration) {
        loaded!(self.hipEmulatorSetCollectiveTime(device.ordinal(), time.as_nanos() as u64));
    }

    /// What `buffer` holds this instant, whatever is queued.
    pub fn peek<T: Element + Pod>(&self, buffer: &DeviceBuffer<T>) -> Vec<T> {
        self.peek_at(buffer.as_ptr(), buffer.len())
    }

    /// As [`peek`](Self::peek), for a buffer that has been moved into a call.
    pub fn peek_at<T: Pod>(&self, address: *const T, len: usize) -> Vec<T> {
        let mut elements = vec![T::zeroed(); len];
        let (bytes, source) = (bytemuck::cast_slice_mut::<T, u8>(&mut elements), address.addr());
        if !bytes.is_empty() {
            loaded!(self.hipEmulatorPeek(bytes.as_mut_ptr(), source, bytes.len()));
        }
        elements
    }

    /// The device's pinned bytes, device-wide waits and hangs.
    pub fn usage(&self, device: &Device) -> Usage {
        loaded!(self.hipEmulatorUsage(device.ordinal()))
    }

    /// How often `function`, such as `hipHostMalloc`, has been called with `device` current.
    pub fn calls(&self, device: &Device, function: &str) -> usize {
        let function = c_string(function);
        loaded!(self.hipEmulatorCalls(device.ordinal(), function.as_ptr()))
    }

    /// The ordinal of this thread's current device.
    pub fn current_device(&self) -> usize {
        loaded!(self.hipEmulatorCurrent())
    }

    /// Makes `hipStreamWaitEvent` do nothing on the device's streams, to show that a test needs the wait.
    ///
    /// That causes races on purpose, so it also starts to [record](Self::record_races) them.
    pub fn ignore_waits(&self, device: &Device, ignore: bool) {
        loaded!(self.hipEmulatorIgnoreWaits(device.ordinal(), ignore));
    }

    /// From now on, a race that involves one of the device's streams is recorded and does not abort the process.
    pub fn record_races(&self, device: &Device) {
        loaded!(self.hipEmulatorRecordRaces(device.ordinal()));
    }

    /// The races that have been recorded since the last call. Each names both accesses.
    pub fn take_races(&self, device: &Device) -> Vec<String> {
        let take = || {
            let mut text = [0; 512];
            let len = loaded!(self.hipEmulatorTakeRace(device.ordinal(), text.as_mut_ptr(), text.len()));
            (len > 0).then(|| String::from_utf8_lossy(&text[..len]).into_owned())
        };
        std::iter::from_fn(take).collect()
    }

    /// Sets how many hardware queues each priority has, for the HIP streams that are created from now on.
    ///
    /// With 1, a stream that waits holds up every other of its priority. With 0, streams share nothing.
    pub fn set_hardware_queues(&self, device: &Device, queues: usize) {
        loaded!(self.hipEmulatorSetHardwareQueues(device.ordinal(), queues));
    }

    /// Makes a lone `ncclSend` or `ncclRecv` take its turn with the device's other NCCL kernels.
    pub fn order_lone_transfers(&self, device: &Device) {
        loaded!(self.hipEmulatorOrderLoneTransfers(device.ordinal()));
    }

    /// Whether this process has a context on the device: it has retained one, or has made memory, a stream or an event.
    pub fn has_context(&self, ordinal: usize) -> bool {
        loaded!(self.hipEmulatorHasContext(ordinal))
    }

    /// Sets the bytes a second of each direction. Zero is no limit.
    pub fn set_rates(&self, device: &Device, to_host: f64, to_device: f64) {
        loaded!(self.hipEmulatorSetRates(device.ordinal(), to_host, to_device));
    }

    /// Sets the longest delay before a copy, a kernel or a job of NCCL.
    pub fn set_jitter(&self, device: &Device, jitter: Duration) {
        loaded!(self.hipEmulatorSetJitter(device.ordinal(), jitter.as_nanos() as u64));
    }

    fn boot(&self, devices: usize) -> usize {
        loaded!(self.hipEmulatorBoot(devices))
    }

    /// # Safety
    ///
    /// The loaded function called `name` must have the type `F`.
    unsafe fn loaded_function<F: Copy>(&self, _linked: F, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.library.get(name) }.expect("the loaded emulator should have every control")
    }
}

fn c_string(name: &str) -> CString {
    CString::new(name).expect("a function's name has no NUL")
}

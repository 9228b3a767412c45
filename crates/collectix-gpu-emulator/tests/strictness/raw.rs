//! The emulator's C interface, called past the safe layer, which would not break the rules.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use collectix_device::{Device, Stream};
use collectix_gpu_emulator::{Effect, install, library_path};
use libloading::Library;

// SAFETY: the emulator has no initialisers.
pub static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(library_path()) }.unwrap());

/// Calls a function of HIP, CUDA or NCCL, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the arguments have the function's types, and the emulator checks their values.
        unsafe {
            let function = $crate::raw::LIBRARY.get::<unsafe extern "C" fn($(status!(@infer $argument)),*) -> u32>(stringify!($name));
            function.unwrap()($($argument),*)
        }
    }};
    (@infer $argument:expr) => { _ };
}

/// Calls a function that must succeed.
macro_rules! ok {
    ($name:ident($($argument:expr),*)) => { assert_eq!(status!($name($($argument),*)), 0, stringify!($name)) };
}

pub const LEN: usize = 64;
pub const TO_DEVICE: u32 = 1;
pub const TO_HOST: u32 = 2;
pub const NOT_READY: u32 = 600;

/// One of everything, on the current device.
#[derive(Clone, Copy, Default)]
pub struct Kit {
    pub device: i32,
    pub memory: usize,
    /// Pinned, but not portable.
    pub host: usize,
    pub stream: usize,
    pub event: usize,
}

impl Kit {
    pub fn on(device: i32) -> Self {
        let mut kit = Self { device, ..Self::default() };
        ok!(hipSetDevice(device));
        ok!(hipMalloc(&raw mut kit.memory, LEN));
        ok!(hipHostMalloc(&raw mut kit.host, LEN, 0u32));
        ok!(hipStreamCreateWithFlags(&raw mut kit.stream, 1u32));
        ok!(hipEventCreateWithFlags(&raw mut kit.event, 2u32));
        kit
    }

    /// The same memory and event, with a new stream of this priority.
    pub fn with_stream(mut self, priority: i32) -> Self {
        ok!(hipStreamCreateWithPriority(&raw mut self.stream, 1u32, priority));
        self
    }

    pub fn device(&self) -> Device {
        install();
        Device::hip(self.device as usize).unwrap()
    }

    pub fn safe_stream(&self) -> Stream {
        // SAFETY: a test that destroys the stream does not use this view afterwards.
        unsafe { Stream::from_raw(&self.device(), self.stream as *mut _) }
    }

    pub fn set(&self, byte: i32) {
        ok!(hipMemsetAsync(self.memory, byte, LEN, self.stream));
    }

    pub fn add(&self, addend: u32) {
        install().add(&self.safe_stream(), self.memory as *mut u32, LEN / 4, addend, Duration::ZERO);
    }

    pub fn download(&self) {
        copy(self.host, self.memory, LEN, TO_HOST, self.stream);
    }

    pub fn first_word(&self) -> u32 {
        install().peek_at(self.memory as *const u32, 1)[0]
    }

    pub fn synchronize(&self) {
        ok!(hipStreamSynchronize(self.stream));
    }

    pub fn is_busy(&self) -> bool {
        status!(hipStreamQuery(self.stream)) == NOT_READY
    }

    /// Makes the stream wait until the returned flag is at least 1.
    pub fn hold(&self) -> &'static AtomicU32 {
        let flag = new_flag();
        ok!(hipStreamWaitValue32(self.stream, flag.as_ptr(), 1u32, 0u32, u32::MAX));
        flag
    }

    pub fn start_endless_copy(&self) {
        install().inject_copy(&Device::hip(0).unwrap(), 1, Effect::Hang);
        self.download();
    }
}

pub fn copy(target: usize, source: usize, len: usize, kind: u32, stream: usize) {
    ok!(hipMemcpyAsync(target, source, len, kind, stream));
}

pub fn new_flag() -> &'static AtomicU32 {
    let mut word = std::ptr::null_mut::<u32>();
    ok!(hipHostMalloc(&raw mut word, 4usize, 1u32));
    // SAFETY: the word is aligned, and is never freed.
    let flag = unsafe { AtomicU32::from_ptr(word) };
    flag.store(0, SeqCst);
    flag
}

/// Enters CUDA's interface on device 0, and gives a new stream and a new event.
pub fn cuda_stream_and_event() -> (usize, usize) {
    let (mut context, mut stream, mut event) = (0usize, 0usize, 0usize);
    ok!(cuDevicePrimaryCtxRetain(&raw mut context, 0));
    ok!(cuCtxSetCurrent(context));
    ok!(cuStreamCreate(&raw mut stream, 1u32));
    ok!(cuEventCreate(&raw mut event, 2u32));
    (stream, event)
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Gives what should be stuck the time to show that it is not.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(60));
}

use std::sync::LazyLock;
use std::time::Duration;

use collectix_device::{Device, DeviceBuffer, Stream};
use collectix_gpu_emulator::{Effect, install, library_path};
use libloading::Library;

use crate::in_child;

// SAFETY: the emulator has no initialisers.
static HIP: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(library_path()) }.unwrap());

/// Calls HIP past the safe layer, which would not break the rules.
macro_rules! hip {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the arguments have the function's types, and the emulator checks their values.
        unsafe {
            let function = HIP.get::<unsafe extern "C" fn($(hip!(@infer $argument)),*) -> u32>(stringify!($name));
            assert_eq!(function.unwrap()($($argument),*), 0);
        }
    }};
    (@infer $argument:expr) => { _ };
}

const LEN: usize = 64;
const TO_DEVICE: u32 = 1;
const TO_HOST: u32 = 2;

/// One of everything, on the current device.
#[derive(Default)]
struct Kit {
    memory: usize,
    /// Pinned, but not portable.
    host: usize,
    stream: usize,
    event: usize,
}

impl Kit {
    fn on(device: i32) -> Self {
        let mut kit = Self::default();
        hip!(hipSetDevice(device));
        hip!(hipMalloc(&raw mut kit.memory, LEN));
        hip!(hipHostMalloc(&raw mut kit.host, LEN, 0u32));
        hip!(hipStreamCreateWithFlags(&raw mut kit.stream, 1u32));
        hip!(hipEventCreateWithFlags(&raw mut kit.event, 2u32));
        kit
    }

    fn start_endless_copy(&self) {
        install().inject_copy(&Device::hip(0).unwrap(), 1, Effect::Hang);
        copy(self.host, self.memory, LEN, TO_HOST, self.stream);
    }
}

fn copy(target: usize, source: usize, len: usize, kind: u32, stream: usize) {
    hip!(hipMemcpyAsync(target, source, len, kind, stream));
}

fn assert_aborts(test: &str, rule: &str, misuse: fn(Kit)) {
    let Some(output) = in_child(&format!("rules::{test}"), &[], || misuse(Kit::on(0))) else { return };
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.lines().any(|line| line.starts_with("HIP emulator: ") && line.contains(rule)), "{said}");
    assert!(ended_abruptly(&output));
}

fn ended_abruptly(output: &std::process::Output) -> bool {
    !output.status.success() && !String::from_utf8_lossy(&output.stdout).contains("test result")
}

macro_rules! aborts {
    ($($test:ident: $rule:literal => $misuse:expr;)*) => {$(
        #[test]
        fn $test() {
            assert_aborts(stringify!($test), $rule, $misuse);
        }
    )*};
}

aborts! {
    unpinned_memory: "pinned" => |kit| copy(kit.memory, [0u8; LEN].as_ptr().addr(), LEN, TO_DEVICE, kit.stream);
    overrun_on_the_device: "bounds" => |kit| copy(kit.host, kit.memory + 1, LEN, TO_HOST, kit.stream);
    overrun_on_the_host: "bounds" => |kit| copy(kit.host + 1, kit.memory, LEN, TO_HOST, kit.stream);
    wrong_direction: "direction" => |kit| copy(kit.host, kit.memory, LEN, TO_DEVICE, kit.stream);
    host_memory_as_the_devices: "device memory" => |kit| copy(kit.host, kit.host, LEN, TO_HOST, kit.stream);

    memory_pinned_for_another_device: "pinned" => |kit| copy(kit.host, Kit::on(1).memory, LEN, TO_HOST, 0);
    memory_of_another_device: "another device" => |kit| copy(Kit::on(1).host, kit.memory, LEN, TO_HOST, 0);
    stream_of_another_device: "own device is current" => |kit| hip!(hipEventRecord(Kit::on(1).event, kit.stream));
    event_of_another_device: "stream of its own device" => |kit| hip!(hipEventRecord(kit.event, Kit::on(1).stream));

    recording_a_pending_event: "recorded again" => |kit| {
        kit.start_endless_copy();
        hip!(hipEventRecord(kit.event, kit.stream));
        hip!(hipEventRecord(kit.event, kit.stream));
    };
    freeing_device_memory_under_a_copy: "pending" => |kit| {
        kit.start_endless_copy();
        hip!(hipFree(kit.memory));
    };
    freeing_pinned_memory_under_a_copy: "pending" => |kit| {
        kit.start_endless_copy();
        hip!(hipHostFree(kit.host));
    };

    freeing_twice: "live allocation" => |kit| (0..2).for_each(|_| hip!(hipFree(kit.memory)));
    freeing_the_wrong_kind: "live allocation" => |kit| hip!(hipHostFree(kit.memory));
    destroying_a_stream_twice: "live stream" => |kit| (0..2).for_each(|_| hip!(hipStreamDestroy(kit.stream)));
    destroying_an_event_twice: "live event" => |kit| (0..2).for_each(|_| hip!(hipEventDestroy(kit.event)));
    using_an_unknown_stream: "alive" => |kit| hip!(hipStreamSynchronize(kit.event));
    using_an_unknown_event: "alive" => |kit| hip!(hipEventQuery(kit.stream));
}

#[test]
fn the_host_faults_on_device_memory() {
    let touch = || {
        let memory = Kit::on(0).memory as *const u8;
        println!("touching");
        // SAFETY: none; this process is meant to die here.
        unsafe { memory.read_volatile() };
    };
    let Some(output) = in_child("rules::the_host_faults_on_device_memory", &[], touch) else { return };
    assert!(String::from_utf8_lossy(&output.stdout).contains("touching") && ended_abruptly(&output));
}

#[test]
fn the_null_stream_and_blocking_streams_wait_for_each_other() {
    let (control, device) = (install(), Device::hip(0).unwrap());
    let mut handle = std::ptr::null_mut();
    hip!(hipStreamCreate(&raw mut handle));
    // SAFETY: the stream is never destroyed.
    let (blocking, null) = (unsafe { Stream::from_raw(&device, handle) }, Stream::default_of(&device));
    let buffer = DeviceBuffer::zeroed(&device, 1).unwrap();
    for (first, second) in [(&blocking, &null), (&null, &blocking)] {
        control.fill(first, &buffer, &[1], Duration::from_millis(30));
        control.fill(second, &buffer, &[2], Duration::ZERO);
        first.synchronize().and(second.synchronize()).unwrap();
        assert_eq!(control.peek(&buffer), [2]);
    }
}
